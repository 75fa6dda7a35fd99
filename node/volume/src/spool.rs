//! A list that may be too long for memory: written once, and then read once.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Seek},
    marker::PhantomData,
    path::Path,
};

use anyhow::Result;
use bincode::config::standard;
use serde::{Serialize, de::DeserializeOwned};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Spool<T>(BufWriter<File>, PhantomData<T>);

pub struct Replay<T>(BufReader<File>, PhantomData<T>);

impl<T: Serialize> Spool<T> {
    /// The file has no name, so no crash leaves it behind.
    pub fn new(directory: &Path) -> Result<Self> {
        Ok(Self::to(tempfile::tempfile_in(directory)?))
    }

    pub fn to(file: File) -> Self {
        Self(BufWriter::with_capacity(BUFFER_BYTES, file), PhantomData)
    }

    pub fn push(&mut self, item: &T) -> Result<()> {
        Ok(bincode::serde::encode_into_std_write(item, &mut self.0, standard()).map(drop)?)
    }

    /// Positioned at its start.
    pub fn into_file(self) -> Result<File> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        Ok(file)
    }

    pub fn replay(self) -> Result<Replay<T>> {
        Replay::of(self.into_file()?)
    }
}

impl<T> Replay<T> {
    pub fn of(mut file: File) -> Result<Self> {
        file.rewind()?;
        Ok(Self(BufReader::with_capacity(BUFFER_BYTES, file), PhantomData))
    }
}

impl<T: DeserializeOwned> Replay<T> {
    pub fn read(&mut self) -> Result<Option<T>> {
        if self.0.fill_buf()?.is_empty() {
            return Ok(None);
        }
        Ok(Some(bincode::serde::decode_from_std_read(&mut self.0, standard())?))
    }
}
