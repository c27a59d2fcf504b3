// Checks the JSON list of custom resources on standard input against their makers' schemas.
import { readFileSync } from "node:fs";

for (const resource of JSON.parse(readFileSync(0, "utf8"))) {
  const maker = resource.apiVersion.includes("istio.io") ? "istio" : "prometheus-operator";
  const models = await import(`@kubernetes-models/${maker}/${resource.apiVersion}/${resource.kind}`);
  new models[resource.kind](resource).validate();
  console.log(resource.kind);
}
