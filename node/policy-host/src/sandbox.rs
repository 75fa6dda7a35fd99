//! The limits on one run of a policy, and its deterministic WASI environment.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::Result;
use rand::{SeedableRng, rngs::ChaCha8Rng};
use wasmtime::{Config, Engine, ResourceLimiter, Store, Trap, UpdateDeadline, format_err};
use wasmtime_wasi::{
    HostMonotonicClock, HostWallClock, WasiCtxBuilder, WasiCtxView, WasiView,
    p1::WasiP1Ctx,
    p2::pipe::{MemoryInputPipe, MemoryOutputPipe},
};

/// About one WASM instruction each. Python's runtime needs a few million for a small policy.
pub const FUEL: u64 = 1_000_000_000;
/// Catches what uses no fuel: sleeping, and long calls into the host.
pub const TIME: Duration = Duration::from_secs(2);
pub const MEMORY_BYTES: usize = 256 << 20;
/// For each of standard output and standard error.
pub const OUTPUT_BYTES: usize = 64 << 10;
const TABLE_ELEMENTS: usize = 1 << 20;
const INSTANCES: usize = 256;
const HANDLES: usize = 1024;

/// wasmtime has an error type of its own.
pub fn flatten(error: wasmtime::Error) -> anyhow::Error {
    anyhow::anyhow!("{error:#}")
}

pub fn engine() -> Result<Engine> {
    let mut config = Config::new();
    config.consume_fuel(true).epoch_interruption(true);
    // The same question gets the same answer on every processor.
    config.cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
    config.wasm_backtrace_max_frames(None);
    Engine::new(&config).map_err(flatten)
}

pub struct Sandbox {
    /// Created on first use: most components never call WASI.
    wasi: Option<WasiP1Ctx>,
    stdin: Vec<u8>,
    pub stdout: MemoryOutputPipe,
    pub stderr: MemoryOutputPipe,
    pub has_abstained: bool,
    now: Duration,
    memory_bytes: usize,
    table_elements: usize,
}

impl Sandbox {
    pub fn store(engine: &Engine, now_ms: u64, stdin: Vec<u8>) -> Result<Store<Self>> {
        // One byte over, to tell too much output from output that just fits.
        let pipe = || MemoryOutputPipe::new(OUTPUT_BYTES + 1);
        let now = Duration::from_millis(now_ms);
        let sandbox = Self {
            wasi: None,
            stdin,
            stdout: pipe(),
            stderr: pipe(),
            has_abstained: false,
            now,
            memory_bytes: 0,
            table_elements: 0,
        };
        let mut store = Store::new(engine, sandbox);
        store.limiter(|sandbox| sandbox);
        store.set_fuel(FUEL).map_err(flatten)?;
        // Bounds how much the host copies out of the guest in one call, including the answer.
        store.set_hostcall_fuel(OUTPUT_BYTES * 16);
        store.set_epoch_deadline(1);
        let deadline = Instant::now() + TIME;
        store.epoch_deadline_callback(move |_| {
            if Instant::now() < deadline {
                Ok(UpdateDeadline::Continue(1))
            } else {
                Err(Trap::Interrupt.into())
            }
        });
        Ok(store)
    }

    /// No directory, variable or address is granted.
    pub fn wasi(&mut self) -> &mut WasiP1Ctx {
        self.wasi.get_or_insert_with(|| {
            let mut wasi = WasiCtxBuilder::new()
                .arg("policy")
                .stdin(MemoryInputPipe::new(std::mem::take(&mut self.stdin)))
                .stdout(self.stdout.clone())
                .stderr(self.stderr.clone())
                .wall_clock(StoppedClock(self.now))
                .monotonic_clock(CountingClock::default())
                .secure_random(ChaCha8Rng::seed_from_u64(1))
                .insecure_random(ChaCha8Rng::seed_from_u64(2))
                .insecure_random_seed(3)
                .max_random_size(OUTPUT_BYTES as u64)
                .allow_tcp(false)
                .allow_udp(false)
                .allow_ip_name_lookup(false)
                .build_p1();
            wasi.ctx().table.set_max_capacity(HANDLES);
            wasi
        })
    }
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi().ctx()
    }
}

/// The limits are on the sums, since a component may have many memories and tables.
impl ResourceLimiter for Sandbox {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.memory_bytes = self.memory_bytes.saturating_add(desired - current);
        if self.memory_bytes > MEMORY_BYTES {
            return Err(format_err!("the policy needs over {} MiB of memory", MEMORY_BYTES >> 20));
        }
        Ok(true)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.table_elements = self.table_elements.saturating_add(desired - current);
        if self.table_elements > TABLE_ELEMENTS {
            return Err(format_err!("the policy needs over {TABLE_ELEMENTS} table elements"));
        }
        Ok(true)
    }

    fn instances(&self) -> usize {
        INSTANCES
    }

    fn memories(&self) -> usize {
        // Each reserves gigabytes of address space.
        8
    }
}

/// Always the question's time.
struct StoppedClock(Duration);

impl HostWallClock for StoppedClock {
    fn resolution(&self) -> Duration {
        Duration::from_millis(1)
    }

    fn now(&self) -> Duration {
        self.0
    }
}

/// Advances a little at each reading, because language runtimes expect time to pass.
#[derive(Default)]
struct CountingClock(AtomicU64);

impl HostMonotonicClock for CountingClock {
    fn resolution(&self) -> u64 {
        1000
    }

    fn now(&self) -> u64 {
        (self.0.fetch_add(1, Ordering::Relaxed) + 1) * self.resolution()
    }
}
