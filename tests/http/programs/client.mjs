// The client of the matrix for Node's fetch; see clients.py.
async function call(method, url, size) {
  const bytes = "x".repeat(Math.abs(size));
  const body = size < 0 ? new Blob([bytes]).stream() : bytes || undefined;
  const response = await fetch(url, { method, body, duplex: "half" });
  let text = "";
  for await (const chunk of response.body ?? []) {
    text += Buffer.from(chunk);
    if (url.endsWith("/events") && text.includes("\n")) break;
  }
  return `${response.status}|${response.headers.getSetCookie()}|${text.split("\n")[0]}`;
}

for (const step of process.argv.slice(2)) {
  const [method, url, size] = step.split(" ");
  console.log(await call(method, url, Number(size)).catch(() => "failed"));
}
