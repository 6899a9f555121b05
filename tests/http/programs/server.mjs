// The agent of the client matrix, as in servers.py.
import { createServer } from "node:http";

function adler32(bytes) {
  let [low, high] = [1, 0];
  for (const byte of bytes) {
    low = (low + byte) % 65521;
    high = (high + low) % 65521;
  }
  return high * 65536 + low;
}

createServer(async (request, response) => {
  const chunks = [];
  for await (const chunk of request) chunks.push(chunk);
  const body = Buffer.concat(chunks);
  switch (request.url) {
    case "/moved":
      return response.writeHead(307, { Location: `http://${request.headers.host}/landed` }).end();
    case "/events":
      return response.writeHead(200, { "Content-Type": "text/event-stream" }).write("data: first\n\n");
    case "/cut":
      return response.write("half", () => response.destroy());
    case "/empty":
      return response.writeHead(204).end();
    default:
      response.writeHead(request.url === "/missing" ? 404 : 200, { "Set-Cookie": ["b=2", "a=1"] });
      response.end(`${request.method} ${request.url} ${body.length} ${adler32(body)}`);
  }
}).listen(process.argv[2], "127.0.0.1");
