import pytest

from kvchat import Engine
from kvchat.doctor import probes
from kvchat.doctor.install import examine_install
from kvchat.runtime.oga.sequence import OgaSequence
from support import kvchat

ABORT_ON_REWIND = """
import os
from kvchat.doctor import probes
probes.PROBES["rewind"] = lambda engine: os._exit(9)
"""


def test_a_crash_is_a_finding_and_the_other_probes_still_run(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ABORT_ON_REWIND, "utf-8")
    done = kvchat("doctor", "-m", tiny(), env={"PYTHONPATH": str(tmp_path)})
    verdicts = {line[:16].strip(): line[16:24].strip() for line in done.stdout.splitlines()}
    assert [verdicts[name] for name in probes.PROBES] == ["ok"] * 7 + ["CRASH"] + ["ok"] * 3
    assert done.returncode == 1
    assert "--set disable=rewind" in done.stdout


@pytest.mark.parametrize("precision", ["int8", "int4", "fp32"])
def test_each_precision_is_found_exact(tiny, precision):
    with Engine(tiny(), precision=precision) as engine:
        assert probes.exactness(engine)[0] == probes.batching(engine)[0] == "ok"


@pytest.mark.parametrize("probe", [probes.rewind, probes.second_append])
def test_a_device_that_gets_the_cache_wrong_is_found_out(tiny, monkeypatch, probe):
    real = OgaSequence._append

    def faulty(self, tokens, *, at):
        real(self, tokens, at=self._held if probe is probes.rewind else 0)

    with Engine(tiny(), disable="snapshots", threads=1) as engine:
        assert probe(engine)[0] == "ok"
        monkeypatch.setattr(OgaSequence, "_append", faulty)
        assert probe(engine)[0] == "wrong"


def test_an_overwritten_wheel_is_noticed(tmp_path, monkeypatch):
    assert {finding.verdict for finding in examine_install()} == {"ok"}
    name = "onnxruntime-genai-directml-ryzenai"
    (info := tmp_path / "amd-0.14.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 0.14.0\n", "utf-8")
    (info / "RECORD").write_text("onnxruntime_genai/__init__.py,sha256=amds,1\n", "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = [finding for finding in examine_install() if finding.verdict == "wrong"]
    assert f"{name} 0.14.0 were overwritten by onnxruntime-genai " in found.detail
