"""DeepSpeed steps the optimizer inside backward, unless it is told that gradients are still accumulating."""

import accelerate_loop
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper


class Engine:
    """Records what Accelerate's wrapper asks of DeepSpeed."""

    def __init__(self):
        self.calls = []

    def set_gradient_accumulation_boundary(self, is_boundary):
        self.calls.append("last" if is_boundary else "more")

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.calls.append("step")


def test_the_example_has_deepspeed_step_once_for_each_step_of_the_loader(tmp_path, monkeypatch):
    AcceleratorState._reset_state()
    wrapper = DeepSpeedEngineWrapper(Engine())
    # This is all that Accelerator.backward does under DeepSpeed.
    monkeypatch.setattr(Accelerator, "backward", lambda self, loss: wrapper.backward(loss, self.sync_gradients))
    accelerate_loop.train(tmp_path, 3)
    assert wrapper.engine.calls == ["more", "last", "step"] * 3
