//! A queue pair's attributes.

use std::ffi::c_int;

use mlx_core::Operation;
use mlx_core::rdma::dynamic::{Attributes, State, Transport};
use mlx_hal_linux::Sleep;

use super::memory::rights;
use super::query::mtu_code;
use super::queue_pair::capacity_of;
use super::{Qp, address};
use crate::abi::*;
use crate::boundary::{INVALID, LACKING, Result, ensure, number};
use crate::lock::lock;

const STATES: [(u32, State); 6] = [
    (IBV_QPS_RESET, State::Reset),
    (IBV_QPS_INIT, State::Idle),
    (IBV_QPS_RTR, State::Receiving),
    (IBV_QPS_RTS, State::Ready),
    (IBV_QPS_SQE, State::SendFailed),
    (IBV_QPS_ERR, State::Failed),
];

fn translate(qp: &Qp, given: &ibv_qp_attr, mask: u32) -> Result<Attributes> {
    let has = |field: u32| mask & field != 0;
    ensure(!has(IBV_QP_ALT_PATH | IBV_QP_EN_SQD_ASYNC_NOTIFY) && mask < 2 * IBV_QP_DEST_QPN, LACKING)?;
    ensure(!has(IBV_QP_PATH_MIG_STATE) || given.path_mig_state == IBV_MIG_MIGRATED, LACKING)?;
    ensure(!has(IBV_QP_STATE) || given.qp_state != IBV_QPS_SQD, LACKING)?;
    ensure(!has(IBV_QP_CAP) && (!has(IBV_QP_PATH_MTU) || (1..=5).contains(&given.path_mtu)), INVALID)?;
    let state = || STATES.iter().find(|state| state.0 == given.qp_state).map(|state| state.1).ok_or(INVALID);
    Ok(Attributes {
        state: has(IBV_QP_STATE).then(state).transpose()?,
        access: has(IBV_QP_ACCESS_FLAGS).then(|| rights(given.qp_access_flags)),
        partition_index: has(IBV_QP_PKEY_INDEX).then_some(given.pkey_index),
        port: has(IBV_QP_PORT).then_some(given.port_num),
        queue_key: has(IBV_QP_QKEY).then_some(given.qkey),
        path: has(IBV_QP_AV).then(|| address::path(qp.context(), &given.ah_attr)).transpose()?,
        mtu: has(IBV_QP_PATH_MTU).then(|| 128 << given.path_mtu),
        peer: has(IBV_QP_DEST_QPN).then_some(given.dest_qp_num),
        first_received: has(IBV_QP_RQ_PSN).then_some(given.rq_psn),
        first_sent: has(IBV_QP_SQ_PSN).then_some(given.sq_psn),
        reads: has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(given.max_rd_atomic),
        answered_reads: has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(given.max_dest_rd_atomic),
        timeout: has(IBV_QP_TIMEOUT).then_some(given.timeout),
        retries: has(IBV_QP_RETRY_CNT).then_some(given.retry_cnt),
        receiver_retries: has(IBV_QP_RNR_RETRY).then_some(given.rnr_retry),
        receiver_delay: has(IBV_QP_MIN_RNR_TIMER).then_some(given.min_rnr_timer),
    })
}

impl Qp {
    pub(crate) fn modify(&self, given: &ibv_qp_attr, mask: u32) -> Result<()> {
        let attributes = translate(self, given, mask)?;
        self.poster.with(|poster| {
            let (driver, pair) = (&mut *self.context().adapter.driver()?, &mut poster.pair);
            driver.device.modify(pair, attributes).wait(&mut Sleep)?;
            match attributes.state {
                Some(State::Reset) => _ = driver.registry.sharing.remove(&pair.number()),
                Some(State::Idle)
                    if pair.shares_receives() && pair.transport() != Transport::ExtendedSender =>
                {
                    driver.registry.sharing.insert(pair.number());
                }
                _ => {}
            }
            let mut kept = lock(&self.given);
            *kept = (
                attributes.path.map_or(kept.0, |_| given.ah_attr),
                attributes.access.map_or(kept.1, |_| given.qp_access_flags),
            );
            attributes.state.into_iter().for_each(|_| self.c.qp_base.state.set(given.qp_state));
            Ok(())
        })
    }

    fn query(&self) -> Result<ibv_qp_attr> {
        let (found, cap) = self.poster.with(|poster| -> Result<_> {
            let found = self.context().adapter.driver()?.device.query(&poster.pair).wait(&mut Sleep)?;
            Ok((found, capacity_of(&poster.pair)))
        })?;
        let qp_state =
            STATES.iter().find(|state| Some(state.1) == found.state).map_or(IBV_QPS_ERR, |state| state.0);
        let (ah_attr, qp_access_flags) = *lock(&self.given);
        self.c.qp_base.state.set(qp_state);
        Ok(ibv_qp_attr {
            qp_state,
            cur_qp_state: qp_state,
            path_mtu: found.mtu.map_or(0, |bytes| mtu_code(bytes.into())),
            qkey: found.queue_key.unwrap_or(0),
            rq_psn: found.first_received.unwrap_or(0),
            sq_psn: found.first_sent.unwrap_or(0),
            dest_qp_num: found.peer.unwrap_or(0),
            qp_access_flags,
            cap,
            ah_attr,
            pkey_index: found.partition_index.unwrap_or(0),
            max_rd_atomic: found.reads.unwrap_or(0),
            max_dest_rd_atomic: found.answered_reads.unwrap_or(0),
            min_rnr_timer: found.receiver_delay.unwrap_or(0),
            port_num: found.port.unwrap_or(0),
            timeout: found.timeout.unwrap_or(0),
            retry_cnt: found.retries.unwrap_or(0),
            rnr_retry: found.receiver_retries.unwrap_or(0),
            ..Default::default()
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: &Qp, attributes: &ibv_qp_attr, mask: u32) -> c_int {
    number(|| qp.modify(attributes, mask))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: &Qp,
    attributes: &mut ibv_qp_attr,
    _mask: u32,
    made: &mut ibv_qp_init_attr,
) -> c_int {
    number(|| {
        *attributes = qp.query()?;
        let ibv_qp { send_cq, recv_cq, srq, qp_type, .. } = qp.c.qp_base;
        let (qp_context, sq_sig_all) = (qp.c.qp_base.qp_context.get(), (qp.send_flags != 0).into());
        *made =
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap: attributes.cap, qp_type, sq_sig_all };
        Ok(())
    })
}
