"""Runs the training steps, with logging, validation and checkpointing."""

import signal
from contextlib import closing
from dataclasses import replace

from reid_dist.data.pipeline.batches import BatchLoader
from reid_dist.errors import DivergenceError, Interrupted
from reid_dist.training.evaluator import Evaluator, build_model_from_state
from reid_dist.training.meter import StepMeter
from reid_dist.training.optimizer import compute_backbone_lr_scale, compute_lr
from reid_dist.training.profiling import profile_steps
from reid_dist.training.progress import display_progress
from reid_dist.training.pseudo_labels import PseudoLabeler
from reid_dist.training.signals import SignalMonitor
from reid_dist.training.state import Engine, TrainState, average_batch_norm_buffers
from reid_dist.training.writers import RunWriters


def run_training_loop(
    engine: Engine,
    steps: range,
    loader: BatchLoader,
    labeler: PseudoLabeler | None,
    evaluator: Evaluator,
    writers: RunWriters | None,
) -> TrainState:
    """Run `steps` and return the final state. On a stop signal, save a checkpoint and raise `Interrupted`."""
    recipe = evaluator.data.recipe
    sampler = evaluator.data.sampler
    train = recipe.train
    context = evaluator.context
    meter = StepMeter(context, recipe)
    monitor = SignalMonitor(context)
    batches = loader.iterate_batches(steps)

    def snapshot_state(step: int) -> TrainState:
        meter.check_losses()
        state = average_batch_norm_buffers(engine.snapshot_state(), context)
        if not state.is_finite():
            raise DivergenceError(f"The weights are not finite after step {step}.")
        return replace(state, pseudo_labels=labeler.get_labels()) if labeler else state

    profiler = profile_steps(writers.trace_path if writers else None, len(steps))
    with monitor.handle_signals(), closing(batches), display_progress(steps) as progress, profiler as advance_profiler:
        for step in steps:
            round_metrics = {}
            if labeler and (step - 1) % sampler.steps_per_round == 0:
                model = build_model_from_state(snapshot_state(step - 1), evaluator.data)
                round_metrics = labeler.start_round(step, model, loader)
            with meter.measure_data_wait():
                batch = next(batches)
            lr = compute_lr(train, sampler.steps_per_epoch, step)
            backbone_lr = lr * compute_backbone_lr_scale(train, sampler.steps_per_epoch, step)
            meter.add_step(step, engine.run_step(batch, lr, backbone_lr))
            progress.count_step()
            advance_profiler()

            decision = monitor.poll_decision()
            should_stop = step == steps[-1] or bool(decision.signal)
            should_validate = _is_multiple(step, recipe.epochs_between_validations * sampler.steps_per_epoch)
            should_save = _is_multiple(step, train.checkpoint_every) if train.checkpoint_every else decision.is_save_due

            if should_validate or round_metrics or step in (1, steps[-1]) or _is_multiple(step, train.log_every):
                record = {"step": step, "epoch": step / sampler.steps_per_epoch, "lr": lr, **meter.read_metrics()}
                record |= round_metrics
                if should_validate:
                    model = build_model_from_state(snapshot_state(step), evaluator.data)
                    scores, _ = evaluator.validate_model(model, step)
                    if writers:
                        writers.best.update_model(model, record["epoch"], scores)
                    record |= {f"val_{name}": score for name, score in scores.items() if isinstance(score, float)}
                progress.show_record(record)
                if writers:
                    writers.metrics.append_record(record)

            if should_save or should_stop:
                state = snapshot_state(step)
                if writers:
                    writers.save_checkpoint(step, state)
            if should_stop:
                break

        monitor.wait_for_decision()
        if writers:
            writers.checkpoints.wait_for_write()
        # This is also a barrier: if another rank exited first, the launcher would terminate rank 0 during its save.
        stop_signal = max(context.all_gather_object(monitor.received_signal))
        with context.propagate_errors():
            if writers and stop_signal:  # after the last step only the model file is required
                writers.checkpoints.require_saved_checkpoint()

    if stop_signal:
        name = signal.Signals(stop_signal).name
        raise Interrupted(f"Stopped by {name} and saved step {step}. Rerun the command to resume.", stop_signal)
    return state


def _is_multiple(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
