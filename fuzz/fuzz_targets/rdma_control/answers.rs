//! Every RDMA object, on a card that lies about its capabilities, port and partitions, and with any peer.

use std::time::Duration;

use arbitrary::Arbitrary;
use mlx_core::rdma::{
    Access, AddressConfig, Endpoint, Gid, QueuePairConfig, Reliable, Request, SharedReceiveConfig,
    WindowScope,
};
use mlx_core::regs::Opcode;
use mlx_core::{Device, Error, Operation};
use mlx_fuzz::Patch;
use mlx_interposer::Interposer;
use mlx_sim::{Card, Profile};

/// After the status, as far as the driver reads most answers.
const ANSWER: std::ops::Range<usize> = 0x10..0x110;

#[derive(Arbitrary, Debug)]
pub struct Input {
    infiniband: bool,
    sizes: Sizes,
    /// Changes to the peer's endpoint.
    peer: Vec<Patch>,
    /// Each change, with the query that it is for, counted from the first.
    answers: Vec<(u8, Patch)>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Sizes {
    sends: u8,
    receives: u8,
    spans: u8,
    inline: u16,
}

pub fn run(Input { infiniband, sizes, peer, answers }: Input) {
    let profile = if infiniband { Profile::Cx4Infiniband } else { Profile::Cx4Lx };
    let card = Card::with_options(profile, mlx_fuzz::options());
    let (honest, mut queries) = (peer.is_empty() && answers.is_empty(), 0);
    let (hal, _bus) = Interposer::new(&card, move |exchange| {
        if matches!(
            exchange.opcode(),
            Opcode::QUERY_HCA_CAP
                | Opcode::QUERY_NIC_VPORT_CONTEXT
                | Opcode::QUERY_HCA_VPORT_CONTEXT
                | Opcode::QUERY_HCA_VPORT_GID
                | Opcode::QUERY_HCA_VPORT_PKEY
                | Opcode::ACCESS_REG
                | Opcode::QUERY_QP
        ) {
            let end = ANSWER.end.min(exchange.output.len());
            for (_, patch) in answers.iter().filter(|(query, _)| query % 24 == queries) {
                patch.apply(&mut exchange.output[ANSWER.start..end]);
            }
            queries += 1;
        }
    });
    let delay = &mut card.delay();
    let outcome = Device::open(hal, mlx_fuzz::config()).wait(delay).and_then(|mut device| {
        let used = use_all(&mut device, sizes, &peer).wait(delay);
        used.and(device.close().wait(delay))
    });
    if let Err(error) = outcome {
        assert!(!honest && !error.to_string().is_empty(), "{error}");
    }
    assert!(card.now() < Duration::from_secs(300), "the driver waited for {:?}", card.now());
    assert!(card.allocations().is_empty(), "memory was lost");
    mlx_fuzz::assert_memory_respected(&card);
}

async fn use_all(device: &mut Device<Interposer>, sizes: Sizes, changes: &[Patch]) -> Result<(), Error> {
    let changed = |endpoint: Endpoint| {
        let mut bytes = endpoint.to_bytes();
        changes.iter().for_each(|patch| patch.apply(&mut bytes));
        Endpoint::from_bytes(bytes)
    };
    let ethernet = device.info().is_ethernet();
    let own = if ethernet { AddressConfig::Roce([192, 0, 2, 1].into()) } else { AddressConfig::Infiniband };
    let (domain, address) = (device.create_domain().await?, device.create_address(own).await?);
    let memory = device.create_memory(9000)?;
    let region = device.register(&domain, &[memory.part(1, 8999)?], Access::ALL).await?;
    let (receives, spans) = (1 + usize::from(sizes.receives), 1 + usize::from(sizes.spans % 30));
    let (list, inline) = (&[region.span(0, 1)?; 30][..spans], &[0; 940][..usize::from(sizes.inline) % 941]);

    let config = QueuePairConfig::datagram(1).receive_depth(receives).receive_spans(spans);
    let idle = device.create_queue_pair(&domain, &address, config).await?;
    let mut datagrams = device.activate(idle).await?;
    datagrams.receive(0, list)?;
    datagrams.post(Request::send_to(inline, &datagrams.destination(changed(datagrams.endpoint())?)?))?;
    device.join_multicast(&mut datagrams, Gid([0xff; 16])).await?;

    let config = SharedReceiveConfig::new(receives).spans(spans);
    let mut shared = device.create_shared_receives::<Reliable>(&domain, config).await?;
    shared.receive(0, list)?;
    // A long request takes the room of several, and all six must fit.
    let config =
        QueuePairConfig::reliable().send_depth(64 + usize::from(sizes.sends)).shared_receives(&shared);
    let idle = device.create_queue_pair(&domain, &address, config).await?;
    let peer = changed(idle.endpoint())?;
    let mut pair = device.connect(idle, peer).await?;
    pair.post(Request::write(inline, region.remote()))?;
    pair.post(Request::read(list, region.remote()))?;
    pair.post(Request::fetch_and_add(region.remote(), 1))?;
    let mut fast = device.create_fast_region(&domain, &[memory.whole()]).await?;
    pair.register(0, &mut fast, &[memory.whole()], Access::ALL)?;
    pair.invalidate(0, &fast)?;
    let mut window = device.create_window(&domain, WindowScope::QueuePair).await?;
    pair.change_key(window.bind(region.span(0, 1)?, Access::REMOTE_READ))?;
    if !ethernet {
        device.set_alternate_path(&mut pair, peer).await?;
        device.migration(&pair).await?;
    }
    let xrcd = device.create_extended_domain().await?;
    let config = QueuePairConfig::reliable().send_depth(1 + usize::from(sizes.sends));
    device.create_queue_pair(&domain, &address, config.extended_sender(&xrcd)).await?;
    device.create_queue_pair(&domain, &address, config.managed_sends()).await?;
    let mut flushed = 0;
    device.reset(pair, |_| flushed += 1).await?;
    assert_eq!(flushed, 6);
    device.deregister(region).await
}
