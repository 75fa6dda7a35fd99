//! A test of whether the new revision has more bad requests than the stable one, which may be looked
//! at after every request.
//!
//! If the two are alike, each bad request falls on the new revision with the probability of its share,
//! whatever makes it bad and however often that happens. The evidence is how much likelier the split
//! that was seen is if the new one is worse. It is a likelihood ratio, and so by Ville's inequality it
//! ever reaches 1/α with a probability of at most α.

/// How many times worse it may be. Each alternative gets an equal part of the belief.
const RATIOS: [f64; 4] = [2.0, 4.0, 16.0, 256.0];

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub bad: f64,
    pub all: f64,
}

/// `periods` are the new and the stable revision's counts, and `baseline` stands in where the stable
/// one had no requests. Periods are compared one by one: shares differ between them, so an outage in
/// one would otherwise count against whichever revision had more requests then.
pub fn of_being_worse(periods: &[(Count, Count)], baseline: Count) -> f64 {
    let (mut paired, mut alone, mut evidence) = ([0.0; RATIOS.len()], Count::default(), 0.0);
    for (index, (new, stable)) in periods.iter().enumerate().rev() {
        if stable.all == 0.0 {
            alone = Count { bad: alone.bad + new.bad, all: alone.all + new.all };
        }
        // It may have turned worse at the start of any period, the first most likely.
        let belief = if index == 0 { 0.5 } else { 0.5 / (periods.len() - 1) as f64 };
        for (sum, ratio) in paired.iter_mut().zip(RATIOS) {
            *sum += log_ratio(*new, *stable, ratio);
            evidence +=
                belief / RATIOS.len() as f64 * (*sum + log_ratio(alone, baseline, ratio)).exp();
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
