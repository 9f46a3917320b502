"""A folder that is damaged, or exported into again: right results or an `InputError`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import RELEASE, run
from damages import damages

import tunecli
from tunecli.runtime.manifest import add_to_manifest, read_manifest

LAYER = "{name: conv, op: conv2d, layout: NHWC, input: [%d, 6, 6, 8], out_channels: 8, kernel: 3%s}"


def export(home, batch, more=""):
    (home / "spec.yaml").write_text(LAYER % (batch, more))
    return run(home, "export", "spec.yaml", "--out", "kernels")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export(home := tmp_path_factory.mktemp("exported"), 1, ", templates: [winograd]")
    return home / "kernels"


def output_of(kernel):
    rng = np.random.default_rng(0)
    return kernel.bind(**{t.name: rng.random(t.shape, "f") for t in kernel.signature.inputs})()


def refused_damages(folder):
    """Runs in a process of its own, since the fault to be feared is a crash."""
    path, refused = folder / "manifest.json", 0
    manifest, rng = json.loads(path.read_text()), np.random.default_rng(0)
    for name, kernel in dict(tunecli.load(folder)).items():
        inputs = {t.name: rng.random(t.shape, "f") for t in kernel.signature.inputs}
        expected = kernel.bind(**inputs)()
        for damaged in damages(manifest | {"kernels": {name: manifest["kernels"][name]}}):
            path.write_text(json.dumps(damaged))
            try:
                for opened in tunecli.load(folder).values():
                    np.testing.assert_array_equal(opened.bind(**inputs)(), expected)
            except tunecli.InputError:
                refused += 1
    return refused


@pytest.mark.parametrize("age", ["new", "released"])
def test_no_damage_to_an_entry_gives_a_crash_or_a_wrong_output(age, exported, tmp_path):
    folder = shutil.copytree(exported if age == "new" else RELEASE / "kernels", tmp_path / "k")
    script = f"import sys; sys.modules['torch'] = None; sys.path[:0] = {sys.path}; import runpy\n"
    script += f"runpy.run_path({__file__!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True)
    assert done.returncode == 0 and int(done.stdout) > 300, done.stderr.decode()


def test_a_damaged_entry_is_named_and_a_new_export_mends_it(exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "kernels") / "manifest.json"
    manifest = json.loads(path.read_text())
    entry = manifest["kernels"]["conv"]
    entry["signature"]["packed_bytes"] //= 10
    path.write_text(json.dumps(manifest))
    with pytest.raises(tunecli.InputError, match=r"damaged at 'conv'.*signature"):
        tunecli.load(path.parent)["conv"]
    entry["machine"]["threads"] = 0
    path.write_text(json.dumps(manifest))
    with pytest.raises(tunecli.InputError, match=r"machine\.threads"):
        tunecli.load(path.parent)
    add_to_manifest(path.parent, read_manifest(exported))
    assert output_of(tunecli.load(path.parent)["conv"]).shape == (1, 4, 4, 8)


def test_a_second_batch_size_and_a_second_export_lose_nothing(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "kernels")
    loaded_first, expected = tunecli.load(folder), output_of(tunecli.load(exported)["conv"])

    def batches():
        return {n: k.signature.inputs[0].shape[0] for n, k in tunecli.load(folder).items()}

    warning = export(tmp_path, 2, ", templates: [direct]").stderr
    (kept,) = batches().keys() - {"conv"}
    assert batches() == {"conv": 2, kept: 1} and repr(kept) in warning
    loaded_second = tunecli.load(folder)
    export(tmp_path, 1, ", templates: [direct]")
    assert batches()["conv"] == 1 and sorted(batches().values()) == [1, 2]
    assert len(list(folder.glob("*.so"))) == 2
    # Programs that loaded the folder before get what its names meant then.
    np.testing.assert_allclose(output_of(loaded_first["conv"]), expected, rtol=1e-4)
    assert output_of(loaded_second["conv"]).shape[0] == 2


if __name__ == "__main__":
    print(refused_damages(Path(sys.argv[1])))
