//! The folder in which modelled cards meet. Each listens on a socket that is named after its link address.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::net::sockopt::socket_peercred;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Station {
    Mac([u8; 6]),
    Lid(u16),
}

impl Station {
    fn name(self) -> String {
        match self {
            Self::Mac([a, b, c, d, e, f]) => {
                format!("mac-{:012x}", u64::from_be_bytes([0, 0, a, b, c, d, e, f]))
            }
            Self::Lid(lid) => format!("lid-{lid}"),
        }
    }

    /// The station of this one's kind that a socket's name stands for.
    fn kin(self, name: &str) -> Option<Self> {
        Some(match self {
            Self::Mac(_) => {
                let [_, _, mac @ ..] =
                    u64::from_str_radix(name.strip_prefix("mac-")?, 16).ok()?.to_be_bytes();
                Self::Mac(mac)
            }
            Self::Lid(_) => Self::Lid(name.strip_prefix("lid-")?.parse().ok()?),
        })
    }

    /// Where a frame from this station goes: `None` for a group.
    pub(super) fn destination(self, frame: &[u8]) -> Option<Self> {
        const FIRST_MULTICAST_LID: u16 = 0xc000;
        match (self, *frame.first_chunk::<6>()?) {
            (Self::Mac(_), mac @ [first, ..]) => (first & 1 == 0).then_some(Self::Mac(mac)),
            (Self::Lid(_), [_, _, high, low, _, _]) => {
                Some(u16::from_be_bytes([high, low])).filter(|&lid| lid < FIRST_MULTICAST_LID).map(Self::Lid)
            }
        }
    }
}

fn user() -> u32 {
    // SAFETY: it has no preconditions.
    unsafe { libc::geteuid() }
}

/// Frames reach registered memory, so they pass only between processes of one user, whatever the folder's mode.
pub(super) fn is_own(socket: impl AsFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid.as_raw() == user())
}

pub(super) struct Folder(File);

impl Folder {
    /// Where the user's processes meet unless they are told otherwise.
    pub(super) fn usual() -> PathBuf {
        std::env::temp_dir().join(format!("mlx-fabric-{}", user()))
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        // Another user could plant a link to one of this user's folders.
        if [folder.metadata()?, fs::symlink_metadata(path)?].iter().any(|it| it.uid() != user()) {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
        }
        Ok(Self(folder))
    }

    /// This is short enough for a socket's address, and stays right when the program changes its directory.
    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    /// Takes the first of `wanted` that no living process has.
    pub(super) fn claim(
        &self,
        wanted: impl Iterator<Item = Station>,
    ) -> io::Result<Option<(Station, UnixListener)>> {
        self.0.lock()?;
        let claimed = self.claim_locked(wanted);
        self.0.unlock().and(claimed)
    }

    fn claim_locked(
        &self,
        mut wanted: impl Iterator<Item = Station>,
    ) -> io::Result<Option<(Station, UnixListener)>> {
        let Some(station) = wanted.find(|&station| self.is_free(station)) else { return Ok(None) };
        self.release(station);
        let listener = UnixListener::bind(self.path().join(station.name()))?;
        listener.set_nonblocking(true)?;
        Ok(Some((station, listener)))
    }

    fn is_free(&self, station: Station) -> bool {
        let kind = self.connect(station).err().map(|error| error.kind());
        matches!(kind, Some(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused))
    }

    /// Reserves the first of `wanted` that is neither taken nor reserved, for as long as the file is open anywhere.
    pub(super) fn reserve<T>(
        &self,
        mut wanted: impl Iterator<Item = (T, Station)>,
    ) -> io::Result<Option<(T, File)>> {
        self.0.lock()?;
        let reserved = wanted.find_map(|(name, station)| {
            let file = File::create(self.reservation(station)).ok()?;
            (self.is_free(station) && file.try_lock().is_ok()).then_some((name, file))
        });
        self.0.unlock().map(|()| reserved)
    }

    pub(super) fn is_reserved(&self, station: Station) -> bool {
        File::open(self.reservation(station)).is_ok_and(|file| file.try_lock().is_err())
    }

    fn reservation(&self, station: Station) -> PathBuf {
        self.path().join(format!("reserved-{}", station.name()))
    }

    pub(super) fn release(&self, station: Station) {
        // There is usually none.
        let _ = fs::remove_file(self.path().join(station.name()));
    }

    /// A socket to that station, which never blocks.
    pub(super) fn connect(&self, station: Station) -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        connect(&socket, &SocketAddrUnix::new(self.path().join(station.name()))?)?;
        if is_own(&socket) { Ok(socket) } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }

    /// The other stations of that one's kind, among them those of processes that were killed.
    pub(super) fn others(&self, own: Station) -> Vec<Station> {
        let entries = fs::read_dir(self.path()).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| own.kin(entry.file_name().to_str()?))
            .filter(|&other| other != own)
            .collect()
    }
}

#[test]
fn a_station_is_taken_until_its_process_has_gone() {
    let path = std::env::temp_dir().join(format!("mlx-verbs-test-{}", std::process::id()));
    let folder = Folder::open(&path.join("long".repeat(40))).unwrap();
    let claim = || folder.claim((1..=2).map(Station::Lid)).unwrap();
    let (first, second) = (claim().unwrap(), claim().unwrap());
    assert_eq!((first.0, second.0, claim().is_none()), (Station::Lid(1), Station::Lid(2), true));
    assert_eq!(folder.others(Station::Lid(1)), [Station::Lid(2)]);
    drop(first);
    assert_eq!(claim().unwrap().0, Station::Lid(1));

    let reserve = || folder.reserve((1..=3).map(|lid| (lid, Station::Lid(lid)))).unwrap();
    let (one, three) = (reserve().unwrap(), reserve().unwrap());
    assert_eq!((one.0, three.0, reserve().is_none()), (1, 3, true));
    assert_eq!([1, 2, 3].map(|lid| folder.is_reserved(Station::Lid(lid))), [true, false, true]);
    fs::remove_dir_all(path).unwrap();
}
