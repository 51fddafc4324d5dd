//! A server's life cycle for the sweeps: a shared CQ with its members, and a loan.

use mlx_core::rdma::{
    Access, AddressConfig, Outcome, QueuePairConfig, Reliable, Request, SharedCompletionConfig,
    SharedReceiveConfig,
};
use mlx_core::{Device, Error, EventQueueConfig};
use mlx_sim::{Card, SimHal};

use super::pause;

/// It panics if a request goes astray on a device that still answers.
pub(super) async fn life_cycle(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let domain = device.create_domain().await?;
    let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).await?;
    let events = device.create_event_queue(EventQueueConfig::new(0)).await?;
    let queue = device.create_shared_completions(SharedCompletionConfig::new(32, 4).notify(&events)).await?;
    let config = SharedReceiveConfig::new(2).complete_on(&queue);
    let mut shared = device.create_shared_receives::<Reliable>(&domain, config).await?;
    device.set_receive_limit(&shared, 1).await?;
    let config = QueuePairConfig::reliable().receive_depth(2).complete_on(&queue);
    let near = device.create_queue_pair(&domain, &address, config.cookie(1)).await?;
    let far = device.create_queue_pair(&domain, &address, config.shared_receives(&shared).cookie(2)).await?;
    let (to_near, to_far) = (near.endpoint(), far.endpoint());
    let (mut near, mut far) = (device.connect(near, to_far).await?, device.connect(far, to_near).await?);
    let (mut key, mut buffers) = (device.create_loan_key(&domain).await?, device.create_buffers(2, 4)?);
    shared.receive(0, buffers.next().unwrap())?;

    near.change_key(key.lend(buffers.next().unwrap(), Access::REMOTE_WRITE).signalled(false))?;
    near.post(Request::send(b"lent"))?;
    pause(card).await;
    far.post(Request::write(b"back", key.remote()))?;
    for _ in 0..3 {
        pause(card).await;
    }
    let mut outcomes = Vec::new();
    let _near = device.reset(near, |end| outcomes.push(end.outcome)).await?;
    drop(far);
    device.settle().await?;
    let (orphan, lent) = (queue.poll()?, device.revoke(key).await?);
    device.settle().await?;

    assert_eq!((outcomes, &*lent.unwrap()), (vec![Ok(Outcome::Done)], &b"back"[..]));
    assert!(orphan.is_some_and(|end| end.cookie.is_none() && end.buffer.as_deref() == Some(b"lent")));
    Ok(())
}
