//! One slot's copy of the data, as its recipe describes it.

use std::{net::SocketAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{text, words::words};

words! {
    CopyState {
        /// It has no data, or only part of it.
        Empty = "empty",
        /// It is being cloned or rewound.
        Copying = "copying",
        /// It takes no writes and receives nothing, so its position is final.
        Fenced = "fenced",
        /// None of the others: the database is starting, or cannot reach its primary.
        Waiting = "waiting",
        CatchingUp = "catching-up",
        Following = "following",
        Primary = "primary",
    }
}

/// What a recipe's `position` command prints: `STATE [TERM [OFFSET]]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub state: CopyState,
    /// The last term in which it led or followed. Its log is a prefix of that term's primary's.
    pub term: u64,
    /// The end of its log. A primary that has crashed does not know that until it has recovered.
    pub offset: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyReport {
    pub position: Position,
    /// The position was read after the copy had done what this sequence number asks of it.
    pub sequence: Option<u64>,
    /// Where replicas would reach it.
    pub address: Option<SocketAddr>,
}

impl Position {
    pub fn is_empty(&self) -> bool {
        matches!(self.state, CopyState::Empty | CopyState::Copying)
    }
}

impl FromStr for Position {
    type Err = String;

    fn from_str(output: &str) -> Result<Self, String> {
        let line = output.lines().last().unwrap_or_default();
        let parse = || {
            let mut words = line.split_whitespace();
            let state = words.next()?.parse().ok()?;
            let mut number = || words.next().map(str::parse::<u64>).transpose().ok();
            // No term is so large that the next one would overflow.
            let term = number()?.map_or(Some(0), |it| (it < u64::MAX / 2).then_some(it))?;
            let offset = number()?;
            words.next().is_none().then_some(Self { state, term, offset })
        };
        parse().ok_or_else(|| {
            format!(
                "printed {:?}; expected `STATE [TERM [OFFSET]]`, where STATE is one of {}",
                text::clip(line, 100),
                text::list(CopyState::WORDS.iter().map(|(word, _)| word))
            )
        })
    }
}
