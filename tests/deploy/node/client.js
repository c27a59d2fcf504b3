// After `npm install` and `buf generate PROTOS_FOLDER`: node client.js HOST:PORT TOKEN TEXT
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { GenerationService } from "./generated/draftwire/v1/generation_pb.js";

const [address, token, text] = process.argv.slice(2);
const client = createClient(GenerationService, createGrpcTransport({ baseUrl: `http://${address}` }));
const request = { prompt: { case: "text", value: text }, sampling: { seed: 5n }, stopping: { maxTokens: 12 } };

for await (const response of client.generate(request, { headers: { authorization: `Bearer ${token}` } })) {
  process.stdout.write(response.text);
}
