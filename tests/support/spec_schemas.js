// Prints each revision's JSON Schema, as bundled in the official conformance suite.
const bundle = require("node:fs").readFileSync(process.argv[2], "utf8");
const [, literals, table] = bundle.match(
  /(\w+=\{\$schema:`[^`]+`,definitions:\{Annotations:.*?);const \w+=(\{"2025-03-26":.*?\})/s,
);
// The newest revision's key is a variable, declared elsewhere in the bundle.
const keyed = table.replace(/\[(\w+)\]/, JSON.stringify(process.argv[3]));
const schemas = require("node:vm").runInNewContext(`const ${literals}; (${keyed})`);
process.stdout.write(JSON.stringify(schemas));
