//! A sequential test of whether the new revision has more bad requests than the stable one. It
//! stays valid however often it is evaluated.
//!
//! If the two are alike, each bad request falls on the new revision with the probability of its
//! share, whatever the cause and the error rate. The evidence is how much likelier the observed
//! split is if the new revision is worse. That is a likelihood ratio, so by Ville's inequality the
//! probability that it ever reaches 1/α is at most α.

/// The alternative hypotheses: how many times worse the new revision is. Their priors are equal.
const RATIOS: [f64; 4] = [2.0, 4.0, 16.0, 256.0];

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub bad: f64,
    pub all: f64,
}

/// `periods` are the new and the stable revision's counts. `baseline` is used where the stable one
/// had no requests. Periods are compared one by one because their shares differ: otherwise an
/// outage would count against whichever revision had more requests at the time.
pub fn of_being_worse(periods: &[(Count, Count)], baseline: Count) -> f64 {
    let (mut paired, mut alone, mut evidence) = ([0.0; RATIOS.len()], Count::default(), 0.0);
    for (index, (new, stable)) in periods.iter().enumerate().rev() {
        if stable.all == 0.0 {
            alone = Count { bad: alone.bad + new.bad, all: alone.all + new.all };
        }
        // The regression may have begun in any period, most likely the first.
        let prior = if index == 0 { 0.5 } else { 0.5 / (periods.len() - 1) as f64 };
        for (sum, ratio) in paired.iter_mut().zip(RATIOS) {
            *sum += log_ratio(*new, *stable, ratio);
            evidence +=
                prior / RATIOS.len() as f64 * (*sum + log_ratio(alone, baseline, ratio)).exp();
        }
    }
    evidence
}

fn log_ratio(new: Count, stable: Count, ratio: f64) -> f64 {
    if new.all == 0.0 || stable.all == 0.0 {
        return 0.0;
    }
    let share = new.all / (new.all + stable.all);
    new.bad * ratio.ln() - (new.bad + stable.bad) * (1.0 - share + share * ratio).ln()
}
