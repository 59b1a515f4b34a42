import pytest
import runs
import tiny


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """(model, corpus, options) of a run of 2.5 epochs with dropout, hard clipping and 37 lines to evaluate."""
    folder = tmp_path_factory.mktemp("job")
    model = tiny.write_model(folder / "model", "bert", num_hidden_layers=1)
    corpus = tiny.write_lines(folder / "train.txt", tiny.proteins(50))
    held_out = tiny.write_lines(folder / "held_out.txt", tiny.proteins(37, seed=1))
    options = {"validation_file": held_out, "do_eval": True, "max_steps": 10, "max_grad_norm": 0.01, "save_steps": 3}
    return model, corpus, options | {"accelerator": "xla_cpu", "weight_decay": 0.1, "warmup_steps": 2}


@pytest.fixture(scope="session")
def argv(job):
    model, corpus, options = job
    return lambda output, **changes: runs.flags(model, corpus, output, **options | changes)


@pytest.fixture(scope="session")
def reference(argv, tmp_path_factory):
    """That run on one XLA device."""
    from processes import command

    output = tmp_path_factory.mktemp("reference")
    command("train", *argv(output)).ok()
    return output
