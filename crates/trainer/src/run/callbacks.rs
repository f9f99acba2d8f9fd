//! Tells the plugins' callbacks of a run's events, and makes what they ask of one rank everyone's.

use anyhow::{Context, Result, ensure};
use flashover_core::{Callback, Progress};

use super::Run;

impl Run<'_> {
    pub(super) fn notify(
        &mut self,
        mut event: impl FnMut(&mut dyn Callback, &mut Progress) -> Result<()>,
    ) -> Result<()> {
        // Callbacks may steer the run, and cannot move it.
        let Progress { step, total_steps, epoch, tokens, .. } = self.progress;
        let progress = &mut self.progress;
        let outcome = self.callbacks.iter_mut().try_for_each(|(name, callback)| {
            event(&mut **callback, progress).with_context(|| format!("the callback {name} failed"))
        });
        (progress.step, progress.total_steps, progress.epoch, progress.tokens) = (step, total_steps, epoch, tokens);
        let factor = progress.learning_rate_factor;
        self.plan.world.agree(outcome.and_then(|()| {
            ensure!(factor.is_finite() && factor >= 0.0, "a callback has set learning_rate_factor to {factor}");
            Ok(())
        }))?;
        self.confer()
    }

    /// The same for an event at which ranks need not confer if no callback hears of it.
    pub(super) fn notify_any(
        &mut self,
        event: impl FnMut(&mut dyn Callback, &mut Progress) -> Result<()>,
    ) -> Result<()> {
        if self.has_callbacks { self.notify(event) } else { Ok(()) }
    }

    /// Shares any rank's signal and requests, and rank 0's learning rate.
    pub(super) fn confer(&mut self) -> Result<()> {
        let own = (self.signals.received(), self.progress.requests().clone(), self.progress.learning_rate_factor);
        let all = self.plan.world.gather(&own)?;
        self.progress.learning_rate_factor = all[0].2;
        for (signal, requests, _) in all {
            self.signal = self.signal.or(signal);
            requests.into_iter().for_each(|request| self.progress.request(request));
        }
        Ok(())
    }

    /// Puts into the run's state what its callbacks need in order to resume.
    pub(super) fn note_callbacks(&mut self) -> Result<()> {
        let state_of = |(name, callback): &(String, Box<dyn Callback>)| {
            callback.state().map(|state| Some((name.clone(), state?))).transpose()
        };
        self.state.callbacks = self.plan.world.agree(self.callbacks.iter().filter_map(state_of).collect())?;
        self.state.learning_rate_factor = Some(self.progress.learning_rate_factor).filter(|&factor| factor != 1.0);
        Ok(())
    }

    pub(super) fn restore_callbacks(&mut self) -> Result<()> {
        // Without a callback, nothing could ever change the factor back.
        if self.has_callbacks {
            self.progress.learning_rate_factor = self.state.learning_rate_factor.unwrap_or(1.0);
        }
        for gone in self.state.callbacks.keys().filter(|&saved| self.callbacks.iter().all(|(name, _)| name != saved)) {
            tracing::info!("the run goes on without the callback {gone}, whose plugin this job does not have");
        }
        let restored = self.callbacks.iter_mut().try_for_each(|(name, callback)| {
            let outcome = self.state.callbacks.get(name).map_or(Ok(()), |state| callback.restore(state));
            outcome.with_context(|| format!("cannot resume the callback {name}"))
        });
        self.plan.world.agree(restored)
    }
}
