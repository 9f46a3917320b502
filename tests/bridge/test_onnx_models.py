"""Whole ONNX models, from the command line to `run`."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command_line import run
from damages import damages
from onnx_models import classifier, model, onnx, original, ort

import tunecli
from tunecli.runtime import admission, turns

RNG = np.random.default_rng(0)


def voice():
    """The host finds a length from the data, and a layer follows that."""
    body = """
        a = Conv<pads = [1, 1]>(x, first)  b = Tanh(a)  n = Floor(gain)  k = Cast<to = 7>(n)
        r = Concat<axis = 0>(two_ones, k)  t = Tile(b, r)  y = Conv(t, second)  length = Shape(y)"""
    weights = {"first": (8, 4, 3), "second": (8, 8, 1), "two_ones": [1, 1]}
    return model("float[1,4,time] x, float[1] gain", "float y, int64[3] length", body, **weights)


def speech(length, gain=2.5):
    return {"x": RNG.standard_normal((1, 4, length), np.float32), "gain": np.float32([gain])}


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, strict=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Both models and a kernel, exported into `fast`."""
    folder = tmp_path_factory.mktemp("models")
    onnx.save(classifier(), folder / "net.onnx")
    onnx.save(voice(), folder / "voice.onnx", save_as_external_data=True, size_threshold=300)
    run(folder, "export", "net.onnx", "voice.onnx", "small.yaml", "--out", "fast")
    return folder


@pytest.fixture
def fast(home, tmp_path):
    """A copy, far from the models' own files."""
    return shutil.copytree(home / "fast", tmp_path / "fast")


def test_a_model_behaves_as_an_inference_session(fast):
    library = tunecli.load(fast)
    assert set(library) == {"net", "voice", "small"}
    for name, made in ("net", classifier()), ("voice", voice()):
        session = ort.InferenceSession(made.SerializeToString())
        for ours, theirs in zip(library[name].get_inputs(), session.get_inputs(), strict=True):
            assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)
    net, images = library["net"], RNG.standard_normal((8, 1, 3, 16, 32), np.float32)[..., ::2]
    assert [(port.name, port.shape) for port in net.get_outputs()] == [("y", [1, 10])]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: net.run(["y"], {"x": x}), images))
    for x, found in zip(images, results, strict=True):
        assert_close(found, original(classifier(), {"x": x}))
    assert_close(net.run(None, {"x": images[0].tolist()}), results[0])


def test_wrong_feeds_are_named(fast):
    net, x = tunecli.load(fast)["net"], np.zeros((1, 3, 16, 16), "float32")
    for names, feeds, kind, message in [
        (None, {}, ValueError, "missing x"),
        (None, {"X": x}, ValueError, "no input 'X'"),
        (["z"], {"x": x}, ValueError, "no output 'z'"),
        (None, {"x": x[..., :8]}, ValueError, r"shape \[1, 3, 16, 8\], but the model takes"),
        (None, {"x": x.astype(float)}, TypeError, "dtype float64"),
        (None, x, TypeError, "a dict of arrays"),
    ]:
        with pytest.raises(kind, match=message):
            net.run(names, feeds)


def test_a_model_that_is_wholly_ours_needs_no_onnx_and_no_compiler(fast):
    script = f"""
import sys
sys.modules.update(onnx=None, onnxruntime=None)
import numpy, tunecli
library = tunecli.load({str(fast)!r})
print(library["net"].run(None, {{"x": numpy.ones((1, 3, 16, 16), "float32")}})[0][0, 0])
assert "tvm" not in sys.modules
library["voice"]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (expected,) = original(classifier(), {"x": np.ones((1, 3, 16, 16), "float32")})
    assert float(done.stdout) == pytest.approx(expected[0, 0], rel=1e-4)
    assert done.stderr.endswith("pip install onnxruntime\n")


def test_dynamic_axes_and_computed_lengths_need_no_compiling(fast, monkeypatch):
    monkeypatch.setattr(turns.SizedTurn, "_first_time", None)
    exported = tunecli.load(fast)["voice"]
    for feeds in speech(256, 1), speech(7), speech(1), speech(300, 3):
        assert_close(exported.run(None, feeds), original(voice(), feeds))


def test_other_sizes_are_compiled_once_and_then_left_to_the_host(tmp_path, monkeypatch, caplog):
    made = model("float[3,n] x, float[n,2] z", "float y", "y = MatMul(x, z)")
    onnx.save(made, tmp_path / "product.onnx")
    run(tmp_path, "export", "product.onnx", "--shape", "n=4", "--out", "fast")
    monkeypatch.setattr(admission, "_EAGER_SIZES", 1)
    exported = tunecli.load(tmp_path / "fast")["product"]
    for n, kind in (4, turns.NativeTurn), (5, turns.NativeTurn), (6, turns.HostTurn):
        feeds = {"x": RNG.random((3, n), np.float32), "z": RNG.random((n, 2), np.float32)}
        assert_close(exported.run(None, feeds), original(made, feeds))
        assert isinstance(exported.turns[0].call.call_for(list(feeds.values())), kind)
    assert "ONNX Runtime runs any other" in caplog.text


def test_every_file_of_a_model_is_sealed(fast):
    manifest = json.loads((fast / "manifest.json").read_text())
    entry = manifest["models"]["voice"]
    for file in entry["file"], *entry["files"]:
        whole = (fast / file).read_bytes()
        (fast / file).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(tunecli.InputError, match=f"{file}.* is missing or damaged"):
            tunecli.load(fast)["voice"]
        (fast / file).write_bytes(whole)
    entry["features"] = []
    (fast / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tunecli.InputError, match="not those of its plan"):
        tunecli.load(fast)["voice"]


def test_no_damage_to_a_models_entry_gives_another_error_or_a_wrong_output(fast):
    path, feeds, refused = fast / "manifest.json", {"x": np.ones((1, 3, 16, 16), "float32")}, 0
    expected = tunecli.load(fast)["net"].run(None, feeds)
    for models in damages({"net": json.loads(path.read_text())["models"]["net"]}):
        path.write_text(json.dumps({"version": 1, "kernels": {}, "models": models}))
        try:
            for net in tunecli.load(fast).values():
                assert_close(net.run(None, feeds), expected)
        except tunecli.InputError:
            refused += 1
    assert refused > 100


def test_new_weights_replace_the_old_export(fast, tmp_path):
    before, made = set(fast.iterdir()), classifier()
    made.graph.initializer[-1].raw_data = bytes(4 * 80)
    onnx.save(made, tmp_path / "net.onnx")
    run(tmp_path, "export", "net.onnx", "--out", "fast")
    assert sorted(file.suffix for file in before - set(fast.iterdir())) == [".plan", ".weights"]
    (y,) = tunecli.load(fast)["net"].run(None, {"x": np.ones((1, 3, 16, 16), "float32")})
    assert not y.any()


def test_show_says_what_is_left_and_why(home):
    printed = run(home, "show", "voice.onnx", "--shape", "time=9").stdout
    assert "voice.a: conv1d" in printed and "x [1, 4, 9]" in printed
    assert "in 2 native calls" in printed and "Tile: there is no such operator here (t)" in printed


def test_tune_then_bench_beside_the_peers_and_a_baseline(home):
    pytest.importorskip("openvino")
    run(home, "tune", "net.onnx", "--only", "net.y", "--trials", 2, "--search", "random")
    options = "--against", "onnxruntime,openvino", "--baseline", "fast", "--threshold", "9000%"
    options += "--only", "net", "--processes", 1, "--json", "bench.json"
    run(home, "bench", "net.onnx", *options)
    (result,) = json.loads((home / "bench.json").read_text())["results"]
    assert (result["name"], result["op"], result["status"]) == ("net", "model", "ok")
    assert result["samples_ms"] and result["baseline"]["samples_ms"] and result["error"] < 1e-5
    assert all(result["peers"][name]["error"] < 1e-5 for name in ("onnxruntime", "openvino"))
    assert [part["op"] for part in result["parts"]][-3:] == ["conv2d", "reduce", "matmul"]
    assert "net: time by operator" in run(home, "report").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "cannot read absent.onnx"),
        (["text.onnx"], "text.onnx is not an ONNX model"),
        (["net.onnx", "--shape", "x=2x3x16x16"], "cannot be [2, 3, 16, 16]"),
        (["net.onnx", "--inputs", "text.onnx"], "is no .npz file"),
        (["small.yaml", "--shape", "x=1"], "are for ONNX models"),
    ],
)
def test_bad_input_exits_2_with_the_cause(home, monkeypatch, arguments, message):
    from click.testing import CliRunner

    from tunecli.cli import main

    monkeypatch.chdir(home)
    (home / "text.onnx").write_text("not a model")
    result = CliRunner().invoke(main, ["export", *arguments, "--out", "other"])
    assert result.exit_code == 2 and message in result.stderr and not (home / "other").exists()
