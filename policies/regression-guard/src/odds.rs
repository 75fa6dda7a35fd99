//! A sequential test of whether the new revision has more bad requests than the stable one. It
//! stays valid however often it is evaluated.
//!
//! If the two are alike, each bad request falls on the new revision with the probability of its
//! share, whatever the cause and the error rate. The evidence is how much likelier the observed
//! split is if the new revision is worse. That is a likelihood ratio, so by Ville's inequality the
//! probability that it ever reaches 1/α is at most α.

use std::ops::AddAssign;

/// Evidence that is too weak for a rollback, but strong enough to keep watching.
pub const SUSPICIOUS: f64 = 3.0;
/// The alternative hypotheses: how many times worse the new revision is. Their priors are equal.
const RATIOS: [f64; 4] = [2.0, 4.0, 16.0, 256.0];

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub bad: f64,
    pub all: f64,
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        (self.bad, self.all) = (self.bad + other.bad, self.all + other.all);
    }
}

/// The logarithm of the likelihood ratio for each of [`RATIOS`]. Those of separate requests add up.
#[derive(Clone, Copy, Default)]
pub struct LogOdds([f64; RATIOS.len()]);

impl LogOdds {
    pub fn of(new: Count, stable: Count) -> Self {
        if new.all == 0.0 || stable.all == 0.0 || new.bad + stable.bad == 0.0 {
            return Self::default();
        }
        let share = new.all / (new.all + stable.all);
        Self(RATIOS.map(|ratio| {
            new.bad * ratio.ln() - (new.bad + stable.bad) * (1.0 - share + share * ratio).ln()
        }))
    }

    pub fn evidence(self) -> f64 {
        // The cap keeps sums of these finite.
        self.0.iter().map(|it| it.min(500.0).exp()).sum::<f64>() / RATIOS.len() as f64
    }
}

impl AddAssign for LogOdds {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }
}

/// The regression may have begun in any period, most likely the first. `rest` is the evidence from
/// a period on that is not in `periods`.
pub fn over_periods(periods: &[LogOdds], mut rest: impl FnMut(usize) -> LogOdds) -> f64 {
    let (mut since, mut evidence) = (LogOdds::default(), 0.0);
    for (index, odds) in periods.iter().enumerate().rev() {
        let prior = match (index, periods.len()) {
            (_, 1) => 1.0,
            (0, _) => 0.5,
            (_, count) => 0.5 / (count - 1) as f64,
        };
        since += *odds;
        let mut all = rest(index);
        all += since;
        evidence += prior * all.evidence();
    }
    evidence
}

/// `periods` are the new and the stable revision's counts. `baseline` is used for the last
/// periods, if the stable one had no requests in them. Periods are compared one by one because
/// their shares differ: otherwise an outage would count against whichever revision had more
/// requests at the time.
pub fn of_being_worse(periods: &[(Count, Count)], baseline: Count) -> f64 {
    let paired = Vec::from_iter(periods.iter().map(|(new, stable)| LogOdds::of(*new, *stable)));
    let first_alone = periods.iter().rposition(|(_, it)| it.all > 0.0).map_or(0, |it| it + 1);
    let mut alone = Count::default();
    over_periods(&paired, |index| {
        if index >= first_alone {
            alone += periods[index].0;
        }
        LogOdds::of(alone, baseline)
    })
}
