"""The examples of docs/kubernetes.md."""

import re
import shlex
import shutil

import yaml

from support.chart_parts import MODEL
from support.charts import CHART, helm, render

TEXT = (CHART.parents[1] / "docs/kubernetes.md").read_text()
BLOCKS = [yaml.safe_load(block) for block in re.findall(r"(?s)```yaml\n(.*?)```", TEXT)]


def test_the_install_command_and_every_block_of_values_render():
    _, _, name, chart, *flags = shlex.split(re.search(r"(?m)^helm install .*", TEXT)[0])
    assert CHART.parents[1] / chart == CHART
    assert ("Service", name) in render(*flags)
    examples = [block for block in BLOCKS if not block.keys() & {"dependencies", "externalRules"}]
    assert examples
    for values in examples:
        render(values=MODEL | values)


def test_the_umbrella_chart_builds_and_has_a_service_for_each_alias(tmp_path):
    (block,) = (block for block in BLOCKS if "dependencies" in block)
    shutil.copytree(CHART, tmp_path / "kvrelay")
    (own := tmp_path / "own").mkdir()
    (own / "Chart.yaml").write_text(
        yaml.safe_dump({"apiVersion": "v2", "name": "own", "version": "1.0.0"} | block)
    )
    assert helm("dependency", "build", "--skip-refresh", own).returncode == 0
    done = helm("template", "shop", own, "--kube-version=1.34.0", values={"chat": MODEL, "code": MODEL})
    services = {
        each["metadata"]["name"]
        for each in yaml.safe_load_all(done.stdout)
        if each and each["kind"] == "Service"
    }
    assert {"shop-chat", "shop-code"} <= services
