//! Making and ending connections, and what their queue pairs are set to.

use std::ffi::c_int;

use mlx_core::infiniband::{ConnectConfig, DATAGRAM_PORT_KEY, Offer, Route};

use super::Id;
use super::address::manager;
use super::record::Stage;
use crate::abi::*;
use crate::boundary::{INVALID, Result, array, ensure, status};
use crate::verbs::query::{most_reads, mtu_code};

pub(super) fn address_of(route: &Route) -> ibv_ah_attr {
    let Route { flow_label, hop_limit, traffic_class, .. } = *route;
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: route.gid.0 },
        flow_label,
        sgid_index: 0,
        hop_limit,
        traffic_class,
    };
    ibv_ah_attr { grh, sl: route.service_level, is_global: 1, port_num: 1, ..Default::default() }
}

/// # Safety
///
/// The parameters are the program's.
unsafe fn private_data(given: Option<&rdma_conn_param>) -> &[u8] {
    let given = given.filter(|given| !given.private_data.is_null());
    // SAFETY: the caller's promise.
    given.map_or(&[], |given| unsafe { array(given.private_data, given.private_data_len.into()) })
}

impl Id {
    /// The attributes that take its queue pair to `qp_state`, and their mask. Source: Linux 6.12, `rdma_init_qp_attr`.
    fn attributes(&self, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
        const RTR: u32 = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        const RTS: u32 =
            IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
        self.context()?;
        let mut driver = self.adapter.driver()?;
        let (record, mut to) =
            (driver.ids.of(self)?, ibv_qp_attr { qp_state, port_num: 1, ..Default::default() });
        let mask = match (qp_state, record.terms) {
            _ if !self.is_connected_kind() => {
                to.qkey = DATAGRAM_PORT_KEY;
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
            }
            (IBV_QPS_INIT, terms) => {
                let reads = if record.offer.answered_reads != 0 {
                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
                } else {
                    0
                };
                to.qp_access_flags = terms.map_or(0, |_| IBV_ACCESS_REMOTE_WRITE | reads);
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RTR, Some(terms)) => {
                (to.ah_attr, to.path_mtu) = (address_of(&terms.route), mtu_code(terms.route.mtu.into()));
                (to.dest_qp_num, to.rq_psn) = (terms.offer.queue_pair, record.offer.first_packet);
                to.max_dest_rd_atomic = record.offer.answered_reads;
                RTR
            }
            (IBV_QPS_RTS, Some(terms)) => {
                (to.sq_psn, to.retry_cnt, to.rnr_retry) =
                    (terms.offer.first_packet, record.offer.retries, terms.offer.receiver_retries);
                (to.max_rd_atomic, to.timeout) =
                    (record.offer.reads, record.timeout.unwrap_or(terms.timeout));
                RTS
            }
            _ => return Err(INVALID),
        };
        Ok((to, IBV_QP_STATE | mask))
    }

    /// Takes its queue pair, if it has one, through those states.
    pub(super) fn lead_queue_pair(&self, states: &[u32]) -> Result<()> {
        let Some(qp) = self.queue_pair() else { return Ok(()) };
        states.iter().try_for_each(|&state| {
            let (attributes, mask) = self.attributes(state)?;
            match state {
                IBV_QPS_RTR if !self.is_connected_kind() => qp.modify(&attributes, IBV_QP_STATE),
                IBV_QPS_RTS if !self.is_connected_kind() => {
                    qp.modify(&attributes, IBV_QP_STATE | IBV_QP_SQ_PSN)
                }
                _ => qp.modify(&attributes, mask),
            }
        })
    }

    pub(super) fn fail_queue_pair(&self) -> Result<()> {
        let failed = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        self.queue_pair().map_or(Ok(()), |qp| qp.modify(&failed, IBV_QP_STATE))
    }

    /// `offer`, with what the program asks for in its place. `most` are the card's limits on reads.
    fn amend(&self, offer: Offer, given: Option<&rdma_conn_param>, most: (u8, u8)) -> Result<Offer> {
        let (queue_pair, shares_receives) = match (self.queue_pair(), given) {
            (Some(qp), _) => (qp.c.qp_base.qp_num, !qp.c.qp_base.srq.is_null()),
            (None, Some(given)) => (given.qp_num, given.srq != 0),
            (None, None) => ensure(!self.is_connected_kind(), INVALID).map(|()| (0, false))?,
        };
        let offer = Offer { queue_pair, shares_receives, receiver_retries: 7, ..offer };
        let Some(given) = given.filter(|_| self.is_connected_kind()) else { return Ok(offer) };
        let choose = |asked: u8, usual: u8, most: u8| match u32::from(asked) {
            RDMA_MAX_RESP_RES => Ok(usual),
            _ => ensure(asked <= most, INVALID).map(|()| asked),
        };
        Ok(Offer {
            reads: choose(given.initiator_depth, offer.reads, most.0)?,
            answered_reads: choose(given.responder_resources, offer.answered_reads, most.1)?,
            receiver_retries: given.rnr_retry_count.min(7),
            ..offer
        })
    }

    fn connect(&self, given: Option<&rdma_conn_param>, data: &[u8]) -> Result<()> {
        let driver = &mut *self.adapter.driver()?;
        let (most, record) = (most_reads(&driver.device), driver.ids.at(self, &[Stage::Routed])?);
        let retries = given.map_or(7, |given| given.retry_count.min(7));
        record.offer = self.amend(
            Offer { reads: most.0, answered_reads: most.1, retries, ..record.offer },
            given,
            most,
        )?;
        let ((route, ends), management) = record
            .route
            .zip(record.source.zip(record.destination))
            .zip(driver.management.as_mut())
            .ok_or(INVALID)?;
        let (address, config) =
            (driver.address.as_ref().ok_or(INVALID)?, ConnectConfig::to_port(&route, ends).data(data));
        let connection = match self.is_connected_kind() {
            true => management.connect_detached(address, record.offer, config)?,
            false => management.look_up_detached(address, config)?,
        };
        (record.stage, record.connection) = (Stage::Asking, Some(connection));
        driver.ids.by_connection.insert(connection, self.key());
        Ok(())
    }

    fn accept(&self, given: Option<&rdma_conn_param>, data: &[u8]) -> Result<()> {
        let mut driver = self.adapter.driver()?;
        let (most, record) = (most_reads(&driver.device), driver.ids.at(self, &[Stage::Asked])?);
        let (offer, connection) = (self.amend(record.offer, given, most)?, record.connection.ok_or(INVALID)?);
        record.offer = offer;
        if !self.is_connected_kind() {
            manager(&mut driver)?.introduce_detached(
                connection,
                (offer.queue_pair, DATAGRAM_PORT_KEY),
                data,
            )?;
            driver.ids.of(self)?.stage = Stage::Ended;
            self.release_event();
            return Ok(());
        }
        drop(driver);
        self.lead_queue_pair(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])?;
        let accepted = self.adapter.driver().and_then(|mut driver| {
            manager(&mut driver)?.accept_detached(connection, offer, data)?;
            driver.ids.of(self).map(|record| record.stage = Stage::Accepted)
        });
        accepted.inspect_err(|_| _ = self.fail_queue_pair())?;
        self.complete()
    }

    /// The active side's last step, once the peer has accepted.
    pub(super) fn establish(&self) -> Result<()> {
        let established = self.lead_queue_pair(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]).and_then(|()| {
            let mut driver = self.adapter.driver()?;
            let connection = driver.ids.at(self, &[Stage::Answered])?.connection.ok_or(INVALID)?;
            manager(&mut driver)?.confirm_detached(connection)?;
            driver.ids.of(self).map(|record| record.stage = Stage::Connected)
        });
        established.inspect_err(|_| _ = self.fail_queue_pair())
    }

    fn reject(&self, data: &[u8]) -> Result<()> {
        let mut driver = self.adapter.driver()?;
        let connection = driver.ids.at(self, &[Stage::Asked, Stage::Answered])?.connection.ok_or(INVALID)?;
        manager(&mut driver)?.reject(connection, data)?;
        driver.ids.of(self).map(|record| record.stage = Stage::Ended)
    }

    fn disconnect(&self) -> Result<()> {
        self.fail_queue_pair()?;
        let mut driver = self.adapter.driver()?;
        let record = driver.ids.of(self)?;
        let connection = record.connection.ok_or(INVALID)?;
        if !matches!(record.stage, Stage::Accepted | Stage::Connected) {
            return Ok(());
        }
        record.stage = Stage::Connected;
        manager(&mut driver)?.disconnect(connection)?;
        drop(driver);
        self.complete()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(id: &Id, given: Option<&rdma_conn_param>) -> c_int {
    // SAFETY: they are the program's.
    status(|| id.connect(given, unsafe { private_data(given) }).and_then(|()| id.complete()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(id: &Id, given: Option<&rdma_conn_param>) -> c_int {
    // SAFETY: they are the program's.
    status(|| id.accept(given, unsafe { private_data(given) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: &Id, data: *const u8, length: u8) -> c_int {
    // SAFETY: they are the program's bytes.
    status(|| id.reject(unsafe { array(data, if data.is_null() { 0 } else { length.into() }) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: &Id) -> c_int {
    status(|| ensure(id.queue_pair().is_none(), INVALID).and_then(|()| id.establish()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: &Id) -> c_int {
    status(|| id.disconnect())
}

/// A connection whose confirmation was lost is established when the driver has asked for that again.
#[unsafe(no_mangle)]
extern "C" fn rdma_notify(_: &Id, event: u32) -> c_int {
    status(|| ensure(event == IBV_EVENT_COMM_EST, INVALID))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(id: &Id, attributes: &mut ibv_qp_attr, mask: &mut u32) -> c_int {
    status(|| id.attributes(attributes.qp_state).map(|found| (*attributes, *mask) = found))
}
