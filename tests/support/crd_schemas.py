"""Checks objects against the schemas of the Prometheus operator, the Gateway API and cert-manager."""

import json
import subprocess
from pathlib import Path

from support.processes import missing, program

_FOLDER = Path(__file__).parents[2] / ".venv/crd-schemas"
PACKAGES = {
    "monitoring.coreos.com/v1": "prometheus-operator",
    "gateway.networking.k8s.io/v1": "gateway-api",
    "cert-manager.io/v1": "cert-manager",
}

# The validators let unknown fields pass, which a cluster would drop. A field that they never read is unknown.
_SCRIPT = """
import { readFileSync } from "node:fs";
const faults = [];
for (const [module, object] of JSON.parse(readFileSync(0))) {
  const unread = new Set();
  const watched = (value, path) => {
    if (typeof value !== "object" || value === null) return value;
    for (const key of Object.keys(value)) {
      unread.add(`${path}/${key}`);
      value[key] = watched(value[key], `${path}/${key}`);
    }
    return new Proxy(value, { get: (_, key) => (unread.delete(`${path}/${String(key)}`), value[key]) });
  };
  const { kind } = object;
  try {
    (await import(module))[kind].prototype.validate.call(watched(object, kind));
  } catch (error) {
    faults.push(`${kind}: ${error.message}`);
  }
  faults.push(...[...unread].map((path) => `${path} is unknown`));
}
console.log(JSON.stringify(faults));
"""


def schema_faults(objects):
    if not (_FOLDER / "node_modules").is_dir():
        missing(f"{_FOLDER}, which scripts/test_tools.sh fills,")
    pairs = [
        (f"@kubernetes-models/{PACKAGES[each['apiVersion']]}/{each['apiVersion']}/{each['kind']}", each)
        for each in objects
    ]
    command = [program("node"), "--input-type=module", "--eval", _SCRIPT]
    done = subprocess.run(command, input=json.dumps(pairs), cwd=_FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
