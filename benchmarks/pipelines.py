"""What users of nnU-Net and MONAI gain from their one line, and what the first call costs.

    python benchmarks/pipelines.py [start] [nnunet] [monai]

Needs nnunetv2 and monai. Every run is a process of its own, with random weights.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from models_networks import network

FOLDS = 3


def start(backend):
    """The first call of nnU-Net at 96³."""
    model, x = network("nnunet")
    model = torch.compile(model, backend=backend) if backend else model
    return lambda: model(x)


def nnunet(backend):
    """nnunetv2's own predictor: three folds, two windows each, no mirroring."""
    if backend:
        os.environ["nnUNet_compile"] = "1"  # noqa: SIM112
        torch.compiler.set_default_backend(backend)
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    folds = []
    for fold in range(FOLDS):
        model, _ = network("nnunet")
        torch.manual_seed(fold)
        model.apply(model.initialize)
        folds.append({key: value.clone() for key, value in model.state_dict().items()})
    configuration = {"patch_size": [96, 96, 96], "architecture": {}}
    plans = PlansManager({"configurations": {"3d_fullres": configuration}})
    dataset = {"labels": {"background": 0, "organ": 1, "tumour": 2}}
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.manual_initialization(
        model, plans, plans.get_configuration("3d_fullres"), folds, dataset, "nnUNetTrainer", None
    )
    return lambda: predictor.predict_logits_from_preprocessed_data(_scan(1, 96, 96, 144))


def monai(backend):
    """MONAI's sliding window with SegResNet, on a MetaTensor: three windows, in batches of two."""
    from monai.data import MetaTensor
    from monai.inferers import sliding_window_inference

    model, _ = network("segresnet")
    model = torch.compile(model, backend=backend) if backend else model
    scan = MetaTensor(_scan(1, 4, 96, 96, 240))
    return lambda: sliding_window_inference(scan, (96, 96, 96), 2, model)


def _scan(*shape):
    """Noise within a constant background."""
    scan = torch.full(shape, -1.5)
    body = scan[..., 12:-12, 20:-20, 8:-8]
    body.copy_(torch.randn(body.shape, generator=torch.Generator().manual_seed(0)))
    return scan


def run(case, backend, out):
    """In a process of its own."""
    call, seconds = globals()[case](backend or None), []
    with torch.no_grad():
        for _ in range(2):
            started = time.perf_counter()
            y = call()
            seconds.append(time.perf_counter() - started)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    np.save(out, y.float().numpy())
    print(json.dumps([*seconds, peak_mb]))


def main(cases):
    print("| case | backend | first call | second call | peak memory | error |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        env, out = os.environ | {"TUNECLI_CACHE": folder}, Path(folder, "y.npy")
        for case in cases:
            runs = {"none": "", "tunecli": "tunecli"}
            if case == "start":
                runs |= {"tunecli, cached": "tunecli", "Dynamo alone": "eager"}
            for label, backend in runs.items():
                command = [sys.executable, __file__, "--run", case, backend, out]
                lines = subprocess.check_output(command, env=env, text=True).splitlines()
                first_s, second_s, peak_mb = json.loads(lines[-1])
                if not backend:
                    expected = np.load(out)
                error = np.linalg.norm(np.load(out) - expected) / np.linalg.norm(expected)
                cells = f"{first_s:.1f} s | {second_s:.2f} s | {peak_mb:.0f} MB | {error:.0e}"
                print(f"| {case} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(*sys.argv[2:])
    else:
        main(sys.argv[1:] or ["start", "nnunet", "monai"])
