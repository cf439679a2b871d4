import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvchat import Chat, Engine, KvchatError, SetupError
from kvchat.models.store import fingerprint, stored_models
from support import SMALL, kvchat
from support.tiny import edit_json


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "my fine-tune é")


def stages(model):
    seen = set()
    Engine(model, on_progress=lambda progress: seen.add(progress.stage)).close()
    return seen


def copies(checkpoint):
    return [model for model in stored_models() if model.name == str(checkpoint)]


def test_a_model_is_converted_once_and_its_folder_is_left_alone(checkpoint):
    before = fingerprint(checkpoint), sorted(checkpoint.iterdir())
    assert stages(checkpoint) == {"convert", "load"}
    assert (fingerprint(checkpoint), sorted(checkpoint.iterdir())) == before
    (checkpoint / "results.jsonl").touch()
    assert stages(checkpoint) == {"load"}


def test_a_changed_checkpoint_replaces_its_old_conversion(checkpoint):
    stages(checkpoint)
    edit_json(checkpoint / "config.json", lambda config: config.update(rms_norm_eps=1e-3))
    assert "convert" in stages(checkpoint)
    assert len(copies(checkpoint)) == 1


def test_a_truncated_conversion_is_made_again(checkpoint):
    stages(checkpoint)
    os.truncate(copies(checkpoint)[0].folder / "weights.bin", 1000)
    assert "convert" in stages(checkpoint)


def test_ctrl_c_during_a_conversion_leaves_nothing_behind(checkpoint, kvchat_home):
    def interrupt(progress):
        if progress.stage == "convert" and progress.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Engine(checkpoint, on_progress=interrupt)
    assert not copies(checkpoint)
    assert not list(kvchat_home.glob("models/*.partial"))
    assert "convert" in stages(checkpoint)


def test_processes_that_pull_at_once_convert_once(checkpoint):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: kvchat("pull", checkpoint), range(3)))
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert sum("Converting" in run.stderr for run in runs) == 1


def test_a_pulled_model_runs_with_no_network_and_no_torch(engine):
    program = f"""
import sys
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
sys.addaudithook(refuse)
from kvchat import Chat, Engine
with Engine({SMALL!r}) as engine:
    assert Chat(engine).ask("Hi", max_tokens=8, output={{"type": "boolean"}}).text
assert not {{"torch", "transformers", "huggingface_hub", "ml_dtypes", "onnx_ir"}} & set(sys.modules)
import os
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


def test_models_lists_and_removes(checkpoint):
    stages(checkpoint)
    assert str(checkpoint) in kvchat("models").stdout
    assert kvchat("models", "--remove", checkpoint).returncode == 0
    assert not copies(checkpoint)
    assert (checkpoint / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no model"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda folder: os.truncate(folder / "tokenizer.json", 5000), "damaged"),
    ],
)
def test_a_broken_checkpoint_is_refused_with_the_cause(checkpoint, damage, named):
    damage(checkpoint)
    with pytest.raises(SetupError, match=named):
        Engine(checkpoint)


def test_a_name_that_is_no_folder_and_no_hub_id_is_refused():
    with pytest.raises(SetupError, match="neither a folder nor a hub id"):
        Engine(r"C:\models\nothing here")


@pytest.mark.parametrize(
    ("step", "error", "named"),
    [
        (
            "kvchat.models.convert.checkpoint.Checkpoint.__getitem__",
            MemoryError(),
            "memory to convert",
        ),
        ("onnxruntime_genai.Model", RuntimeError("std::bad_alloc"), "memory to load"),
        ("onnxruntime_genai.Model", RuntimeError("it has multiple hard links"), "with a copy"),
        ("onnxruntime_genai.Generator", RuntimeError("Could not allocate the"), "memory for this"),
    ],
)
def test_a_librarys_failure_is_told_in_plain_words(checkpoint, monkeypatch, step, error, named):
    def fail(*_):
        raise error

    monkeypatch.setattr(step, fail)
    with pytest.raises(KvchatError, match=named), Engine(checkpoint) as engine:
        Chat(engine).ask("Hi")
