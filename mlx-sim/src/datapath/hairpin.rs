//! Hairpin queues: an RQ and an SQ in the card's own memory, which send out again what steering gives them.

use std::collections::VecDeque;
use std::time::Duration;

use mlx_regs::work_queue::{QueueState, WorkQueueContext};

use super::switch::Sender;
use super::work_queue::change_state;
use crate::firmware::{Outcome, Refusal, ensure, existing};
use crate::model::{Model, Work};
use crate::{Object, ObjectKind};

/// How long a frame takes from one queue to the other. It also keeps a frame that comes round again from doing so
/// without end in one instant.
const TURN: Duration = Duration::from_micros(10);

pub(super) struct Hairpin {
    state: QueueState,
    peer: u32,
    /// An RQ's frames, and how many it can hold.
    waiting: VecDeque<Vec<u8>>,
    capacity: usize,
}

impl Model {
    pub(super) fn is_hairpin(&self, queue: Object) -> bool {
        self.function.objects.hairpins.contains_key(&queue)
    }

    pub(super) fn create_hairpin_queue(
        &mut self,
        kind: ObjectKind,
        ring: &WorkQueueContext,
        needs: Vec<Object>,
    ) -> Result<u32, Refusal> {
        let general = self.ethernet_limits()?;
        ensure(general.hairpin(), "the function lacks this kind of queue")?;
        let bytes = general.log_min_hairpin_wq_data_sz()..=general.log_max_hairpin_wq_data_sz();
        let fits = bytes.contains(&ring.log_hairpin_data_sz())
            && ring.log_hairpin_num_packets() <= general.log_max_hairpin_num_packets();
        ensure(fits, "the size of the hairpin queue is out of range")?;
        let objects = &mut self.function.objects;
        let number =
            objects.ledger.create(kind, 1 << general.log_max_rq().min(general.log_max_sq()), needs)?;
        let capacity = 1 << ring.log_hairpin_num_packets();
        objects.hairpins.insert(
            kind.numbered(number),
            Hairpin { state: QueueState::RESET, peer: 0, waiting: VecDeque::new(), capacity },
        );
        Ok(number)
    }

    /// A queue that becomes ready names its peer, and the `vhca_id` of the function that has that.
    pub(super) fn modify_hairpin_queue(
        &mut self,
        queue: Object,
        [from, to]: [QueueState; 2],
        peer: Object,
        function: u16,
    ) -> Outcome {
        if to == QueueState::READY {
            ensure(
                function == self.function.capabilities.general().vhca_id(),
                "hairpins between functions are not modelled",
            )?;
            existing(self.function.objects.hairpins.get(&peer))?;
        }
        let hairpin = existing(self.function.objects.hairpins.get_mut(&queue))?;
        change_state(&mut hairpin.state, from, to)?;
        hairpin.peer = peer.number;
        Ok(())
    }

    /// Linux resets both queues first, so that is demanded.
    pub(super) fn destroy_hairpin_queue(&mut self, queue: Object) -> Outcome {
        let objects = &mut self.function.objects;
        let is_ready = objects.hairpins.get(&queue).is_some_and(|hairpin| hairpin.state == QueueState::READY);
        ensure(!is_ready, "the hairpin queue is still paired")?;
        objects.ledger.destroy(queue)?;
        objects.hairpins.remove(&queue);
        Ok(())
    }

    pub(super) fn enter_hairpin(&mut self, queue: u32, frame: &[u8]) {
        let hairpin = self.function.objects.hairpins.get_mut(&ObjectKind::ReceiveQueue.numbered(queue));
        if let Some(hairpin) =
            hairpin.filter(|it| it.state == QueueState::READY && it.waiting.len() < it.capacity)
        {
            hairpin.waiting.push_back(frame.to_vec());
            self.schedule(TURN, Work::Hairpin { queue });
        }
    }

    pub(crate) fn leave_hairpin(&mut self, queue: u32) {
        let hairpins = &mut self.function.objects.hairpins;
        let Some(receiving) = hairpins.get_mut(&ObjectKind::ReceiveQueue.numbered(queue)) else { return };
        let (frame, peer) = (receiving.waiting.pop_front(), receiving.peer);
        let sending = hairpins.get(&ObjectKind::SendQueue.numbered(peer));
        if let Some(frame) =
            frame.filter(|_| sending.is_some_and(|it| it.state == QueueState::READY && it.peer == queue))
        {
            // The SQ has no TIS, and so no transport domain.
            self.transmit(frame, Sender { domain: u32::MAX, queue: peer });
        }
    }
}
