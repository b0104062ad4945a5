import json

from fastai_ext.cli import main


def test_doctor_names_the_versions_and_the_patches(capsys):
    assert main(["doctor"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "1.0.61" in lines["fastai"]
    assert "applied" in lines["solve"]


def test_the_json_keeps_the_keys_that_scripts_read(capsys):
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found.keys() == {"versions", "gpus", "cuda_fault", "mends"}
    assert found["mends"][0].keys() == {"name", "state", "symptom"}
