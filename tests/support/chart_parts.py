"""Umbrella charts, and the parts of what the chart renders."""

import shutil
from pathlib import Path

import typer
import yaml

from kvrelay.cli.commands import app
from support.charts import CHART, helm

ROLES = ("router", "prefill", "decode")
MODEL = {"model": "a/b"}
# git archive --format=tar.gz --prefix=kvrelay/ 0585361:helm/kvrelay
RELEASED = Path(__file__).parents[1] / "helm/kvrelay-0585361.tgz"


def umbrella(folder, *aliases, chart=CHART):
    """A chart that has a copy of `chart` under each alias."""
    (folder / "charts").mkdir(parents=True)
    (shutil.copytree if chart.is_dir() else shutil.copy)(chart, folder / "charts" / chart.name)
    copies = [
        {"name": "kvrelay", "version": "*", "alias": alias, "condition": f"{alias}.enabled"}
        for alias in aliases
    ]
    about = {"apiVersion": "v2", "name": "umbrella", "version": "1.0.0", "dependencies": copies}
    (folder / "Chart.yaml").write_text(yaml.safe_dump(about))
    return folder


def refusal(values, chart=CHART):
    done = helm("template", chart, "--kube-version=1.34.0", values=values)
    assert done.returncode == 1
    return done.stderr


def pod_spec(objects, role):
    if role == "test":
        return objects["Pod", "kvrelay-test"]["spec"]
    return objects["Deployment", f"kvrelay-{role}"]["spec"]["template"]["spec"]


def container(objects, role):
    (only,) = pod_spec(objects, role)["containers"]
    return only


def mounted(objects, role, path):
    """The mount at a path, and its volume."""
    (mount,) = (each for each in container(objects, role)["volumeMounts"] if each["mountPath"] == path)
    (volume,) = (each for each in pod_spec(objects, role)["volumes"] if each["name"] == mount["name"])
    return mount, volume


def parsed(objects, role):
    """The role's arguments as the real command line reads them, by flag."""
    command = typer.main.get_command(app).commands[role]
    given = command.make_context(role, list(container(objects, role)["args"])).params
    return {flag: given.get(each.name) for each in command.params for flag in each.opts}
