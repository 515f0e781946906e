"""`python -m revformer.export`, against onnxruntime at sizes that the command never saw."""

import onnxruntime
import pytest
import torch

import revformer
from revformer.errors import UnsupportedError
from revformer.models.onnx import export_onnx
from tests.support import Lambda, relative_error
from tests.tiny_runs import command, train

pytestmark = pytest.mark.slow
SIZES = {"dim": 16, "depth": 1, "heads": 2, "max_len": 64, "bucket_size": 4, "n_hashes": 2}


def assert_runs_alike(path, model, **inputs):
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})
    assert relative_error({0: torch.from_numpy(logits)}, {0: model(**inputs).detach()}) < 1e-4


def test_a_run_is_exported_for_any_batch_size_and_length(tmp_path):
    run = train(
        tmp_path / "run", "trainer.steps=1", "model.max_len=64", "model.pattern=[lsh,delta]"
    )
    done = command("revformer.export", run, "--format", "onnx", cwd=tmp_path)
    assert done.stdout.startswith(f"{run / 'model.onnx'}: ")
    for shape in (1, 1), (5, 2), (1, 700):
        assert_runs_alike(run / "model.onnx", revformer.load(run), tokens=torch.randint(256, shape))

    failed = command(
        "revformer.export", run, "--format=onnx", "--output=a/b", cwd=tmp_path, status=1
    )
    assert "existing folder" in failed.stderr


@pytest.mark.parametrize("kind", ["lsh", "favor"])
def test_an_encoder_decoder_is_exported_with_its_masks(kind, tmp_path):
    model = revformer.EncoderDecoder(pattern=[kind], positions="axial", **SIZES).eval()
    export_onnx(model, tmp_path / "model.onnx", with_mask=True)
    source, tokens = torch.randint(256, (4, 64)), torch.randint(256, (4, 9))
    masks = {"source_mask": source > 50, "mask": tokens > 50}
    assert_runs_alike(tmp_path / "model.onnx", model, source=source, tokens=tokens, **masks)


def test_a_model_that_depends_on_the_traced_length_is_refused_and_nothing_is_lost(tmp_path):
    model = revformer.SequenceClassifier(3, pattern=["full"], **SIZES).eval()
    model.stack.layers[0].g = Lambda(lambda x: x * (9 if x.shape[1] > 100 else 0))
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(UnsupportedError):
        export_onnx(model, path, with_mask=False)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
