//! Flashover's training step, schedules, evaluation, checkpoints and logs.
