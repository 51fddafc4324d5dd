//! Bursts and packets against plain vectors of bytes.

use mlx_core::BufferError;
use mlx_core::dma::{Offloads, Packet, PoolConfig};
use mlx_sim::{Card, Profile};

use crate::bench_top::{bytes, open, small};

#[test]
fn random_edits_match_a_vector_and_lose_no_buffer() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let pool = open(&card).create_pool(PoolConfig::new(70).buffer_size(64).headroom(16)).unwrap();
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..200 {
        let mut burst = pool.burst(random.usize(1..12)).unwrap();
        let (mut expected, mut aside) = (Vec::<Vec<u8>>::new(), Vec::<(Packet, Vec<u8>)>::new());
        for _ in 0..200 {
            let (index, count) = (random.usize(0..=expected.len()), random.usize(0..24));
            let fresh: Vec<u8> = (0..random.usize(0..300) >> random.u8(..6)).map(|_| random.u8(..)).collect();
            match (random.u8(..15), burst.get_mut(index)) {
                (0, Some(mut frame)) => {
                    if let Ok(header) = frame.prepend(count) {
                        header.fill(9);
                        expected[index].splice(..0, vec![9; count]);
                    }
                }
                (1, Some(mut frame)) => {
                    drop(frame.trim_front(count).map(|()| expected[index].drain(..count)))
                }
                (2, Some(mut frame)) => match frame.set_len(fresh.len()) {
                    Ok(()) => expected[index].resize(fresh.len(), 0),
                    Err(_) => assert!(fresh.len() > expected[index].len()),
                },
                (8, Some(mut frame)) => {
                    frame.copy_from(&fresh);
                    expected[index].iter_mut().zip(fresh).for_each(|(place, byte)| *place = byte);
                }
                (9, _) => {
                    burst.retain_mut(|mut frame| {
                        frame.as_frame().len() % 7 != 0 && frame.set_len(frame.as_frame().len() - 1).is_ok()
                    });
                    expected.retain_mut(|frame| frame.len() % 7 != 0 && frame.pop().is_some());
                }
                (10, _) => {
                    // The frames of odd lengths go to the back, as many as the other burst holds.
                    let mut other = pool.burst(3).unwrap();
                    let moved: Vec<_> =
                        expected.extract_if(.., |frame| frame.len() % 2 == 1).take(3).collect();
                    assert_eq!(burst.move_to(&mut other, |frame| frame.len() % 2 == 1), Ok(moved.len()));
                    assert_eq!(other.move_to(&mut burst, |_| true), Ok(moved.len()));
                    expected.extend(moved);
                }
                (11, _) => expected.extend(aside.last().and_then(|(packet, bytes)| {
                    burst.push_frame(packet.frame()).ok().map(|()| bytes.clone())
                })),
                (3, Some(_)) => aside.push((burst.take(index).unwrap(), expected.remove(index))),
                (4, Some(_)) => {
                    burst.remove(index);
                    expected.remove(index);
                }
                (5, _) => drop(burst.join(index).map(|()| {
                    let back = expected.remove(index + 1);
                    expected[index].extend(back);
                })),
                (6, _) => expected.extend(
                    aside.pop().and_then(|(packet, bytes)| burst.push_packet(packet).ok().map(|()| bytes)),
                ),
                (7, _) => {
                    burst.retain(|frame| frame.len() % 5 != 0);
                    expected.retain(|frame| frame.len() % 5 != 0);
                }
                _ => expected.extend(burst.push(&fresh).ok().map(|()| fresh)),
            }
            assert!(burst.iter().map(bytes).eq(expected.iter().cloned()));
            assert!(
                burst.iter().zip(&expected).all(
                    |(frame, bytes)| frame.len() == bytes.len() && frame.copy_to(&mut [0; 9000]) == bytes
                )
            );
            assert!(aside.iter().all(|(packet, kept)| bytes(packet.frame()) == *kept));
        }
        drop((burst, aside));
        assert_eq!(pool.available(), 70);
    }
}

#[test]
fn what_does_not_fit_is_refused_with_the_reason() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let device = open(&card);
    let [pool, other] = [3, 1].map(|buffers| device.create_pool(PoolConfig::new(buffers)).unwrap());
    let mut burst = pool.burst(2).unwrap();
    assert_eq!(burst.allocate(1, 2049), Err(BufferError::NoRoom { needed: 2049, available: 2048 }));
    assert_eq!(burst.push(&[0; 3 * 2048 + 1]), Err(BufferError::PoolEmpty));
    assert_eq!((burst.len(), pool.available()), (0, 3));
    burst.push(&[0; 2049]).unwrap();
    assert_eq!(
        burst.get_mut(0).unwrap().set_len(4097),
        Err(BufferError::NoRoom { needed: 4097, available: 4096 })
    );
    assert_eq!(
        burst.get_mut(0).unwrap().prepend(129),
        Err(BufferError::NoRoom { needed: 129, available: 128 })
    );
    assert_eq!(
        (burst.join(0), burst.join(usize::MAX)),
        (Err(BufferError::NoSuchFrame), Err(BufferError::NoSuchFrame))
    );
    assert_eq!((burst.allocate(5, 60), burst.push(&[])), (Ok(1), Err(BufferError::BurstFull)));
    assert_eq!(burst.move_to(&mut other.burst(1).unwrap(), |_| true), Err(BufferError::WrongPool));
    assert_eq!(
        other.burst(1).unwrap().push_packet(burst.take(0).unwrap()).unwrap_err().1,
        BufferError::WrongPool
    );
}

#[test]
fn a_frame_keeps_its_word_and_offloads_wherever_it_goes_and_a_new_one_has_none() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let device = open(&card);
    let [pool, other] =
        [2048, 64].map(|size| device.create_pool(PoolConfig::new(8).buffer_size(size)).unwrap());
    let [mut first, mut second, mut copies] = [&pool, &pool, &other].map(|pool| pool.burst(2).unwrap());
    let offloads = Offloads::new().insert_vlan(!0).segment(!0);
    first.allocate(1, 60).unwrap();
    let mut frame = first.add(200).unwrap();
    frame.set_user_word(u64::MAX - 1);
    frame.set_offloads(offloads);
    assert_eq!(first.move_to(&mut second, |frame| frame.user_word() != 0), Ok(1));
    let packet = second.take(0).unwrap();
    copies.push_frame(packet.frame()).unwrap();
    for frame in [packet.frame(), copies.get(0).unwrap()] {
        assert_eq!((frame.len(), frame.user_word(), frame.offloads()), (200, u64::MAX - 1, offloads));
    }
    let new = second.add(60).unwrap();
    assert_eq!((new.as_frame().user_word(), new.as_frame().offloads()), (0, Offloads::new()));
}

#[test]
fn a_panic_while_frames_are_chosen_leaves_each_in_one_place() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let pool = open(&card).create_pool(PoolConfig::new(16)).unwrap();
    let [mut burst, mut other] = [(); 2].map(|()| pool.burst(8).unwrap());
    (1..=8).for_each(|length| burst.push(&vec![0; length]).unwrap());
    let panics =
        |work: &mut dyn FnMut()| std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
    let is_even_before = |length: usize, end| if length == end { panic!() } else { length.is_multiple_of(2) };
    assert!(panics(&mut || burst.retain(|frame| is_even_before(frame.len(), 4))));
    assert!(panics(&mut || _ = burst.move_to(&mut other, |frame| is_even_before(frame.len(), 7))));
    assert!(burst.iter().map(|frame| frame.len()).eq([5, 7, 8]));
    assert!(other.iter().map(|frame| frame.len()).eq([2, 4, 6]));
    drop((burst, other));
    assert_eq!(pool.available(), 16);
}

#[test]
fn threads_never_share_a_buffer() {
    let card = Card::with_options(Profile::Cx4Lx, small());
    let pool = open(&card).create_pool(PoolConfig::new(45)).unwrap();
    std::thread::scope(|scope| {
        for mark in 0..4 {
            let mut burst = pool.burst(16).unwrap();
            scope.spawn(move || {
                for _ in 0..20_000 {
                    burst.allocate(16, 8).unwrap();
                    burst.iter_mut().for_each(|frame| frame.into_head().fill(mark));
                    assert!(burst.iter().all(|frame| frame.head() == [mark; 8]));
                    burst.clear();
                }
            });
        }
    });
    assert_eq!(pool.available(), 45);
}
