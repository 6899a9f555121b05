import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.Objects;

/** The client of the matrix for Java's HttpClient; see clients.py. */
public class MatrixClient {
    private static final HttpClient CLIENT =
            HttpClient.newBuilder().followRedirects(HttpClient.Redirect.NORMAL).build();

    public static void main(String[] steps) throws InterruptedException {
        for (String step : steps) {
            String[] words = step.split(" ");
            try {
                System.out.println(call(words[0], words[1], Integer.parseInt(words[2])));
            } catch (IOException error) {
                System.out.println("failed");
            }
        }
    }

    private static String call(String method, String url, int size) throws IOException, InterruptedException {
        var bytes = BodyPublishers.ofString("x".repeat(Math.abs(size)));
        var body = size < 0 ? BodyPublishers.fromPublisher(bytes) : bytes;
        var request = HttpRequest.newBuilder(URI.create(url)).method(method, body).build();
        var response = CLIENT.send(request, BodyHandlers.ofInputStream());
        try (var reader = new BufferedReader(new InputStreamReader(response.body()))) {
            String cookies = String.join(",", response.headers().allValues("set-cookie"));
            return response.statusCode() + "|" + cookies + "|" + Objects.toString(reader.readLine(), "");
        }
    }
}
