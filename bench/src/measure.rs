//! The measuring loop, which is that of `peers/bench.h`.

use std::hint::black_box;
use std::time::Instant;

/// A sample is whole laps of the usual rings, and short enough that most see no interrupt.
const STEPS: usize = 256;
const SAMPLES: usize = 301;
/// The samples of the warm-up, and those that callgrind counts.
const COUNTED: usize = 4;

/// A program, and the card that answers it.
pub(crate) trait Measured {
    type Application;

    /// The packets or requests in one step.
    fn operations(&self) -> usize;

    /// What is measured, and what it works on.
    fn step(&mut self) -> (fn(&mut Self::Application), &mut Self::Application);

    /// Plays the card after a step, and checks the step's work.
    fn respond(&mut self);
}

/// The packets counted if this runs under callgrind, and otherwise the median nanoseconds a packet.
pub(crate) fn run(bench: &mut impl Measured) -> f64 {
    // The warm-up.
    (0..COUNTED).for_each(|_| _ = sample(bench));
    if cpu::start_callgrind() {
        (0..COUNTED).for_each(|_| _ = sample(bench));
        return (COUNTED * STEPS * bench.operations()) as f64;
    }
    let (start, first_tick) = (Instant::now(), cpu::now());
    let mut samples = [(); SAMPLES].map(|()| sample(bench));
    let tick = start.elapsed().as_nanos() as f64 / (cpu::now() - first_tick) as f64;
    samples.sort_by(f64::total_cmp);
    samples[SAMPLES / 2] * tick
}

/// The mean ticks a packet, less the cost of the timer.
fn sample(bench: &mut impl Measured) -> f64 {
    let mut total = 0;
    for _ in 0..STEPS {
        let (step, application) = bench.step();
        total += ticks(black_box(step), application);
        total -= ticks(black_box(|_| {}), application);
        bench.respond();
    }
    total as f64 / (STEPS * bench.operations()) as f64
}

#[inline(never)]
fn ticks<A>(step: fn(&mut A), application: &mut A) -> i64 {
    // The responder's stores must not drain inside the step.
    cpu::drain_stores();
    let start = cpu::now();
    step(application);
    cpu::now() - start
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod cpu {
    use std::arch::x86_64::{_mm_clflush, _mm_lfence, _mm_mfence, _rdtsc};

    /// Starts callgrind's instrumentation, and says whether the program runs under it.
    pub(crate) fn start_callgrind() -> bool {
        const START_INSTRUMENTATION: u64 = 0x4354_0004;
        client_request(START_INSTRUMENTATION);
        is_callgrind()
    }

    pub(crate) fn is_callgrind() -> bool {
        const RUNNING_ON_VALGRIND: u64 = 0x1001;
        client_request(RUNNING_ON_VALGRIND) != 0
    }

    /// Moves the line at `address` out of every cache, as a card's write does on many hosts.
    ///
    /// # Safety
    ///
    /// The address is mapped.
    pub(crate) unsafe fn evict(address: *const u8) {
        // SAFETY: the caller's promise, and every x86-64 processor has the instruction.
        unsafe { _mm_clflush(address) }
    }

    /// Valgrind recognises these instructions, which do nothing on a processor (valgrind.h).
    fn client_request(request: u64) -> u64 {
        let (arguments, mut answer) = ([request, 0, 0, 0, 0, 0], 0);
        // SAFETY: the rotations add up to two whole turns, and valgrind only reads the arguments.
        unsafe {
            std::arch::asm!(
                "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
                in("rax") arguments.as_ptr(),
                inout("rdx") answer,
            );
        }
        answer
    }

    pub(super) fn drain_stores() {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _mm_mfence() }
    }

    /// The time-stamp counter, after all earlier instructions and before all later ones.
    pub(super) fn now() -> i64 {
        // SAFETY: every x86-64 processor has these instructions.
        unsafe {
            _mm_lfence();
            let ticks = _rdtsc();
            _mm_lfence();
            ticks as i64
        }
    }
}

/// Coarser, and not comparable with the peers, which run only on x86-64.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) mod cpu {
    use std::sync::{LazyLock, atomic};
    use std::time::Instant;

    pub(crate) fn start_callgrind() -> bool {
        false
    }

    pub(crate) fn is_callgrind() -> bool {
        false
    }

    pub(crate) unsafe fn evict(_: *const u8) {}

    pub(super) fn drain_stores() {
        atomic::fence(atomic::Ordering::SeqCst);
    }

    pub(super) fn now() -> i64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as i64
    }
}
