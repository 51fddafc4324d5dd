//! The life cycle of XRC, windows, CORE-Direct and path migration for the sweeps, within the one port.

use mlx_core::rdma::{
    Access, AddressConfig, Migration, Outcome, QueuePairConfig, Request, SharedCompletionConfig,
    SharedReceiveConfig, Step, WindowScope,
};
use mlx_core::{Device, Error};
use mlx_sim::{Card, SimHal};

use super::pause;

/// It panics if a request goes astray on a device that still answers. Nothing is dropped before the recovery,
/// which would forget that firmware had refused to destroy it.
pub(super) async fn life_cycle(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let (domain, address) =
        (device.create_domain().await?, device.create_address(AddressConfig::Infiniband).await?);
    let memory = device.create_memory(8)?;
    let region = device.register(&domain, &[memory.whole()], Access::LOCAL_WRITE).await?;
    let mut window = device.create_window(&domain, WindowScope::Domain).await?;
    let xrcd = device.create_extended_domain().await?;
    let mut queue = device.create_extended_receives(&xrcd, &domain, SharedReceiveConfig::new(2)).await?;
    device.set_receive_limit(&queue, 1).await?;
    for buffer in device.create_buffers(2, 8)? {
        queue.receive(0, buffer)?;
    }
    let (arrivals, config) = (
        device.create_shared_completions(SharedCompletionConfig::new(0, 1)).await?,
        QueuePairConfig::reliable(),
    );
    let sender = device.create_queue_pair(&domain, &address, config.extended_sender(&xrcd)).await?;
    let receiver = device.create_queue_pair(&domain, &address, config.extended_receiver(&xrcd)).await?;
    let conductor = device.create_queue_pair(&domain, &address, config.conductor()).await?;
    let config = config.managed_sends().receive_depth(1).receives_complete_on(&arrivals);
    let managed = device.create_queue_pair(&domain, &address, config).await?;
    let ends = [sender.endpoint(), receiver.endpoint(), conductor.endpoint(), managed.endpoint()];
    let (mut sender, receiver) =
        (device.connect(sender, ends[1]).await?, device.connect(receiver, ends[0]).await?);
    let (mut conductor, mut managed) =
        (device.connect(conductor, ends[3]).await?, device.connect(managed, ends[2]).await?);
    device.set_alternate_path(&mut conductor, ends[3]).await?;
    device.set_alternate_path(&mut managed, ends[2]).await?;

    managed.receive(0, &[])?;
    conductor.change_key(window.bind(region.span(0, 8)?, Access::ALL).signalled(false))?;
    managed.post(Request::fetch_and_add(window.remote(), 1))?;
    conductor.post(Request::send(b"").signalled(false))?;
    conductor.conduct(Step::wait(&arrivals, 1).signalled(false))?;
    conductor.conduct(Step::enable_sends(&mut managed))?;
    sender.post(Request::send(b"hello").to_queue(queue.number()))?;
    for _ in 0..3 {
        pause(card).await;
    }
    let (state, fetched) = (device.migration(&conductor).await?, managed.poll()?);
    device.migrate(&mut conductor).await?;
    assert_eq!((state, fetched.unwrap().outcome), (Migration::Armed, Ok(Outcome::Fetched(0))));
    let receiver = device.reset(receiver, drop).await?;
    let _receiver = device.connect(receiver, ends[0]).await?;

    // A step that never runs is under way at the end.
    conductor.conduct(Step::wait(&arrivals, 2))?;
    conductor.conduct(Step::enable_sends(&mut managed))?;
    device.recover().await?;
    let mut salvaged = Vec::new();
    assert!(queue.salvage(|end| salvaged.push(end.outcome.ok().and(end.buffer).map(|it| it.to_vec()))));
    assert_eq!(salvaged, [Some(b"hello".to_vec()), None]);
    assert!(managed.salvage(drop) && conductor.salvage(drop));
    // These are left for the teardown.
    let (domain, address) =
        (device.create_domain().await?, device.create_address(AddressConfig::Infiniband).await?);
    let xrcd = device.create_extended_domain().await?;
    let idle = device
        .create_queue_pair(&domain, &address, QueuePairConfig::reliable().extended_receiver(&xrcd))
        .await?;
    Ok(device.connect(idle, ends[0]).await.map(drop)?)
}
