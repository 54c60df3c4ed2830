import json

import numpy as np
import pytest
from clusters import COMMAND, finish, wait_until
from safetensors.numpy import load_file

import tilework as tw
from tilework.train import Example
from tilework.train.replica import share_out

RUN = {"steps": 80, "batch_size": 4, "learning_rate": 0.001, "weight_decay": 0.1}
LINES = [{"text": f"{n} times {n} is {n * n}" + "!" * (n % 17)} for n in range(41)]


@pytest.mark.parametrize(("batches", "replicas"), [(1, 2), (4, 2), (3, 2), (1, 20)])
def test_the_shares_of_a_step_hold_each_example_once_and_are_even(batches, replicas):
    step = [[Example.of(range(5 + n)) for n in range(9)] for _ in range(batches)]
    shares = [[x for batch in share for x in batch] for share in share_out(step, replicas)]
    assert sorted(id(x) for share in shares for x in share) == sorted(
        id(x) for batch in step for x in batch
    )
    loads = [sum(x.inputs for x in share) for share in shares]
    assert len(loads) == replicas and max(loads) - min(loads) <= 12


@pytest.mark.slow
def test_two_workers_follow_one_processs_losses_though_one_is_killed(cluster, llama, tmp_path):
    data, one, two = tmp_path / "data.jsonl", tmp_path / "one", tmp_path / "two"
    data.write_text("\n".join(map(json.dumps, LINES)))
    expected = tw.train.finetune(llama, data, one, **RUN)

    flags = [x for name, value in RUN.items() for x in (f"--{name.replace('_', '-')}", value)]
    flags += ["--workers", 2, "--checkpoint-every", 7, "--json"]
    process = cluster.start(COMMAND, "finetune", llama, data, "--out", two, *flags)
    wait_until((two / "checkpoint.safetensors").exists, process)
    cluster.actors("TrainingWorker")[-1].kill()
    output, errors = finish(process)
    assert "A worker was lost" in errors and "Resuming after step" in errors

    report = json.loads(output)
    np.testing.assert_allclose(report["losses"], expected.losses, rtol=1e-4)
    held_out = {int(step): loss for step, loss in report["held_out_losses"].items()}
    assert held_out == pytest.approx(expected.held_out_losses, rel=1e-4)
    trained = load_file(two / "model.safetensors")
    for name, weight in load_file(one / "model.safetensors").items():
        np.testing.assert_allclose(trained[name], weight, atol=1e-3)


@pytest.mark.slow
def test_a_stopped_lora_run_goes_on_with_more_workers_than_cores(cluster, llama, tmp_path):
    run = RUN | {"steps": 6, "lora": True, "accumulate": 2, "checkpoint_every": 2}
    expected = tw.train.finetune(llama, LINES, tmp_path / "whole", **run)

    def stop(report):
        if len(report.losses) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.train.finetune(llama, LINES, tmp_path / "out", on_step=stop, **run)
    script = f"""
        import tilework as tw
        print(tw.cluster.finetune("{llama}", {LINES}, "{tmp_path}/out", workers=3, **{run}).losses)
    """
    np.testing.assert_allclose(json.loads(cluster.python(script)), expected.losses, rtol=1e-4)
