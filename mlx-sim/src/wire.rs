//! What a port can be plugged into.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::card::Shared;
use crate::firmware::Offer;
use crate::{Card, lock};

/// Takes the frames that a port sends. Frames go the other way through [`Card::receive`].
pub trait Wire: Send + Sync {
    /// The port sends a frame, without its checksum. The card is locked, so this must call no card.
    fn transmit(&self, frame: &[u8]);

    /// The port has started or stopped facing the wire. The card is locked, so this must call no card.
    fn set_carrier(&self, _up: bool) {}

    /// Tells a modelled card at the far end what the port is set to.
    #[doc(hidden)]
    fn set_offer(&self, _offer: Offer) {}

    /// Tells a modelled switch when the next frame leaves, on the card's clock.
    #[doc(hidden)]
    fn set_time(&self, _now: Duration) {}

    /// Follows calls of the methods above, once the card is unlocked. It may call any card.
    fn flush(&self) {}

    /// The wire has been pulled out of the port. It may call any card.
    fn unplugged(&self) {}
}

/// Flushes a wire. An answer may cause an answer without end, so a flush that another causes waits for that
/// one to return, rather than nesting in it.
pub(crate) fn flush(wire: Arc<dyn Wire>) {
    thread_local! {
        /// The wire being flushed, and those that wait.
        static WIRES: RefCell<VecDeque<Arc<dyn Wire>>> = const { RefCell::new(VecDeque::new()) };
    }
    /// Empties the list even if a wire panics.
    struct Flushing;
    impl Drop for Flushing {
        fn drop(&mut self) {
            drop(WIRES.take());
        }
    }

    let Ok(nested) = WIRES.try_with(|wires| {
        wires.borrow_mut().push_back(wire.clone());
        wires.borrow().len() > 1
    }) else {
        // The thread is ending.
        return wire.flush();
    };
    if !nested {
        let _flushing = Flushing;
        while let Some(wire) = WIRES.with_borrow(|wires| wires.front().cloned()) {
            wire.flush();
            WIRES.with_borrow_mut(VecDeque::pop_front);
        }
    }
}

/// A link that is up, with nobody behind it.
pub(crate) struct DeadEnd;

impl Wire for DeadEnd {
    fn transmit(&self, _frame: &[u8]) {}
}

/// What comes down a cable.
pub(crate) enum Arrival {
    Frame(Vec<u8>),
    Carrier(bool),
    Offer(Offer),
}

/// One end of a cable. It does not keep the card at the other end alive.
pub(crate) struct CableEnd(Weak<Shared>);

impl CableEnd {
    pub(crate) fn to(far: &Card) -> Self {
        Self(Arc::downgrade(&far.adapter))
    }

    pub(crate) fn send(&self, arrival: Arrival) {
        if let Some(far) = self.0.upgrade() {
            lock(&far.inbox).push_back(arrival);
        }
    }
}

impl Wire for CableEnd {
    fn transmit(&self, frame: &[u8]) {
        self.send(Arrival::Frame(frame.to_vec()));
    }

    fn set_carrier(&self, up: bool) {
        self.send(Arrival::Carrier(up));
    }

    fn set_offer(&self, offer: Offer) {
        self.send(Arrival::Offer(offer));
    }

    fn flush(&self) {
        if let Some(far) = self.0.upgrade() {
            // A card empties its inbox before it does anything else.
            Card::of(far).act(|_| ());
        }
    }

    fn unplugged(&self) {
        if let Some(far) = self.0.upgrade() {
            Card::of(far).act(|model| model.set_wire(None, false));
        }
    }
}

#[derive(Default)]
struct Recorder(Mutex<Vec<Vec<u8>>>);

impl Wire for Recorder {
    fn transmit(&self, frame: &[u8]) {
        lock(&self.0).push(frame.to_vec());
    }
}

/// The far end of a wire, in the hands of a test.
#[derive(Clone)]
pub struct TestWire {
    card: Card,
    sent: Arc<Recorder>,
}

impl TestWire {
    pub(crate) fn plug(card: &Card) -> Self {
        let sent = Arc::<Recorder>::default();
        card.plug(sent.clone());
        Self { card: card.clone(), sent }
    }

    /// Sends a frame to the card.
    pub fn inject(&self, frame: &[u8]) {
        self.card.receive(frame);
    }

    /// The frames that the card has sent since the last call.
    pub fn take(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut lock(&self.sent.0))
    }
}
