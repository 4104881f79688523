"""`qlora sweep`."""

import json

from typer.testing import CliRunner

from pytest_qlora.cli import build_app
from pytest_qlora.cli.sweep import parse_values


def test_a_sweep_puts_the_variants_side_by_side(project):
    project.save()
    result = CliRunner().invoke(build_app(), ["sweep", "lora.target_modules=[q_proj,v_proj],all-linear", "--json"])
    points = json.loads(result.stdout)["points"]
    assert [point["value"] for point in points] == [["q_proj", "v_proj"], "all-linear"]
    assert points[0]["scores"] != points[1]["scores"]
    assert all(point["tokens_per_second"] > 0 and len(point["scores"]) == 4 for point in points)


def test_sweep_values():
    assert parse_values('1,2e-4,true,nf4,"a,b",["q","v"]') == [1, 2e-4, True, "nf4", "a,b", ["q", "v"]]
