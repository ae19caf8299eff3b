"""The Kokoro voice, unedited, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import relaxvm
from benchmarks import models
from benchmarks.engines import relative_error
from tests.support import onnx_session


def utterance(phonemes, speed, spread, seed):
    """The voices are separate files, so the style vector is seeded."""
    random = np.random.default_rng(seed)
    ids = np.int64([[0, *random.integers(16, 170, phonemes), 0]])
    style = (random.standard_normal((1, 256)) * spread).astype(np.float32)
    return {"input_ids": ids, "style": style, "speed": np.float32([speed])}


def oracles(path):
    """ONNX Runtime with the STFT's result as a second output, and with that result as the input `spectrum`."""
    model = onnx.load(path)
    (stft,) = [node for node in model.graph.node if node.op_type == "STFT"]
    model.graph.output.add(name=stft.output[0])
    whole = onnx_session(model)
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, None))
    stft.CopyFrom(onnx.helper.make_node("Identity", ["spectrum"], stft.output))
    return whole, onnx_session(model)


@pytest.mark.slow
def test_kokoro_speaks():
    """It takes the phase of bins whose imaginary part is rounding noise, so no two engines give the same waveform."""
    try:
        path = models.kokoro()
    except models.Offline as error:
        pytest.skip(str(error))
    vm, spectra = relaxvm.VirtualMachine(relaxvm.compile(path), threads=2), []

    def keep_spectrum(name, before, args, result):
        if name.endswith("fft") and not before:
            spectra.append(np.array(args[-1], np.float32))

    vm.set_instrument(keep_spectrum)
    whole, after_stft = oracles(path)
    for inputs in (utterance(20, 1.0, 0.2, seed=4), utterance(12, 1.3, 0.05, seed=1)):
        (ours,), (theirs, their_spectrum) = vm.run(inputs), whole(inputs)
        # The STFT's input is the sine of a long running sum, which float32 holds to about 1e-3.
        assert relative_error(spectra[-1], their_spectrum) < 1e-2
        assert ours.shape == theirs.shape
        # A real signal's first and last bins are real. The sign of ONNX Runtime's noise there changes the loudness.
        their_spectrum[..., [0, -1], 1] = 0
        denoised, _ = after_stft(inputs | {"spectrum": their_spectrum})
        assert 1 / 1.5 < np.linalg.norm(ours) / np.linalg.norm(denoised) < 1.5
        assert relative_error(ours, after_stft(inputs | {"spectrum": spectra[-1]})[0]) < 1e-3
