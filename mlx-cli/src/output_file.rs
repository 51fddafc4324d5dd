//! Output files that never replace an input, and are never left half-written in silence.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::interrupt::Interruptible;
use crate::output;

/// What a path leads to, whatever it is called.
#[derive(PartialEq)]
pub(crate) enum Identity {
    Existing { device: u64, inode: u64 },
    Future(PathBuf),
}

impl Identity {
    /// `None` for what holds no data to lose, such as `/dev/null`, a terminal or a socket.
    pub(crate) fn of_file(metadata: &Metadata) -> Option<Self> {
        let kind = metadata.file_type();
        let shareable = kind.is_char_device() || kind.is_socket();
        (!shareable).then(|| Self::Existing { device: metadata.dev(), inode: metadata.ino() })
    }

    fn of_output(path: &Path) -> Option<Self> {
        if let Ok(metadata) = output_metadata(path) {
            return Self::of_file(&metadata);
        }
        destination(path).map(Self::Future)
    }
}

/// The name that `path` ends at, through any links, whether or not a file has it. `None` for a missing
/// folder, and for a name such as `/dev/fd/3`, which stands for an open file rather than for its name.
fn destination(path: &Path) -> Option<PathBuf> {
    /// Linux's own limit.
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MOST_LINKS {
        let folder = path.parent()?.canonicalize().ok().filter(|folder| !folder.starts_with("/proc"))?;
        match fs::read_link(&path) {
            Ok(target) => path = folder.join(target),
            Err(_) => return Some(folder.join(path.file_name()?)),
        }
    }
    None
}

/// Fails if one of `outputs` is the input or another of them, by any name.
pub(crate) fn refuse_aliases(input: Option<Identity>, outputs: &[&Path]) -> Result<()> {
    let mut taken = vec![(input, "the input")];
    for path in outputs {
        let identity = Identity::of_output(path);
        if let Some((_, role)) = taken.iter().find(|(other, _)| identity.is_some() && *other == identity) {
            bail!(
                "{} is the same file as {role}, and would overwrite it; choose another name",
                path.display()
            );
        }
        taken.push((identity, "the other output"));
    }
    Ok(())
}

fn standard_output() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

fn output_metadata(path: &Path) -> io::Result<Metadata> {
    if path == "-" { standard_output()?.metadata() } else { fs::metadata(path) }
}

/// Whether writing to `path` is writing to standard output, which then has no room for anything else.
pub(crate) fn is_standard_output(path: &Path) -> bool {
    path == "-"
        || path == "/dev/stdout"
        || Identity::of_output(path).is_some_and(|it| Some(it) == Identity::of_output(Path::new("-")))
}

/// With `true`, opening a block device fails while it is mounted or another program has claimed it.
pub(crate) fn claiming(is_claimed: bool) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(if is_claimed { rustix::fs::OFlags::EXCL.bits().cast_signed() } else { 0 });
    options
}

/// A file being written. Dropping it before [`finish`](Self::finish) tells the user what is left.
pub(crate) struct OutputFile {
    path: PathBuf,
    /// Where it is written until it is whole, if not at `path`.
    draft: Option<PathBuf>,
    writer: BufWriter<Overwriting>,
    /// What waits for the first record or flush.
    header: Vec<u8>,
    /// Whether it holds more than a header.
    worth_keeping: bool,
    finished: bool,
}

/// A file that keeps what it held until something is written to it, or it is flushed.
pub(crate) struct Overwriting {
    file: Interruptible,
    /// Until then, the same file again, if it can hold anything.
    older: Option<File>,
    /// Its name, if it did not exist before.
    created: Option<PathBuf>,
    /// The same file again, if it is a block device.
    disk: Option<File>,
    begun: bool,
}

impl Overwriting {
    fn new(file: File) -> io::Result<Self> {
        Ok(Self { file: Interruptible::new(file)?, older: None, created: None, disk: None, begun: false })
    }

    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let created = destination(path).filter(|_| !path.exists());
        let is_disk = fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_block_device());
        let file = claiming(is_disk).write(true).create(!is_disk).truncate(false).open(path)?;
        let older = file.metadata()?.is_file().then(|| file.try_clone()).transpose()?;
        let disk = is_disk.then(|| file.try_clone()).transpose()?;
        Ok(Self { older, created, disk, ..Self::new(file)? })
    }

    fn begin(&mut self) -> io::Result<&mut Interruptible> {
        self.older.take().map(|older| older.set_len(0)).transpose()?;
        self.begun = true;
        Ok(&mut self.file)
    }
}

impl Write for Overwriting {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.begin()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.begin()?.flush()
    }
}

impl OutputFile {
    /// A file that appears at `path`, or where a link there leads, only once it is whole, so that a failure
    /// spares an older one. Devices and pipes are written in place.
    pub(crate) fn whole_or_not_at_all(path: &Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        if is_standard_output(path) || existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
            return Self::in_place(path);
        }
        // Renaming would get round a file's write protection, and a missing folder should show before the work.
        let tried = Overwriting::open(path).with_context(|| cannot_write(path))?;
        if let Some(Err(TryLockError::WouldBlock)) = tried.older.as_ref().map(File::try_lock) {
            bail!(
                "{}: another program has locked it, and would go on with the older file",
                cannot_write(path)
            );
        }
        tried.created.map(fs::remove_file).transpose().with_context(|| cannot_write(path))?;
        let (draft, file) = create_draft(path, existing.as_ref()).with_context(|| cannot_write(path))?;
        Ok(Self::new(path, Some(draft), Overwriting::new(file)?))
    }

    /// A file that others can read while it grows. `-` is standard output. An older file is spared until this
    /// one has a record or is [flushed](Self::flush).
    pub(crate) fn in_place(path: &Path) -> Result<Self> {
        let file = match is_standard_output(path) {
            true => standard_output().and_then(Overwriting::new),
            false => Overwriting::open(path),
        };
        Ok(Self::new(path, None, file.with_context(|| cannot_write(path))?))
    }

    fn new(path: &Path, draft: Option<PathBuf>, file: Overwriting) -> Self {
        let writer = BufWriter::with_capacity(64 << 10, file);
        Self {
            path: path.to_owned(),
            draft,
            writer,
            header: Vec::new(),
            worth_keeping: false,
            finished: false,
        }
    }

    /// Writes what is of no use without a record after it.
    pub(crate) fn write_header(&mut self, bytes: &[u8]) -> Result<()> {
        self.header.extend(bytes);
        Ok(())
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.worth_keeping = true;
        self.after_header(|writer| writer.write_all(bytes))
    }

    fn after_header(
        &mut self,
        next: impl FnOnce(&mut BufWriter<Overwriting>) -> io::Result<()>,
    ) -> Result<()> {
        let written = self.writer.write_all(&std::mem::take(&mut self.header));
        written.and_then(|()| next(&mut self.writer)).with_context(|| cannot_write(&self.path))
    }

    /// Fails if it is a block device of fewer bytes. Nothing has been written yet.
    pub(crate) fn check_room(&self, bytes: u64) -> Result<()> {
        let Some(mut disk) = self.writer.get_ref().disk.as_ref() else { return Ok(()) };
        let size = disk.seek(SeekFrom::End(0))?;
        ensure!(
            bytes <= size,
            "{bytes} bytes are to be written, and {} has only {size}",
            self.path.display()
        );
        Ok(disk.rewind()?)
    }

    pub(crate) fn has_records(&self) -> bool {
        self.worth_keeping
    }

    /// Writes `value` as one line of JSON.
    pub(crate) fn write_json(&mut self, value: &impl serde::Serialize) -> Result<()> {
        self.write(&serde_json::to_vec(value)?)?;
        self.write(b"\n")
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.after_header(Write::flush)
    }

    /// Declares the file whole.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.complete()
    }

    /// Writes a whole file that will be written again, so that a failure leaves no draft and says no more.
    pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
        let mut file = Self::whole_or_not_at_all(path)?;
        let outcome = file.write(bytes).and_then(|()| file.complete());
        if !std::mem::replace(&mut file.finished, true) {
            let _ = file.draft.as_ref().map(fs::remove_file);
        }
        outcome
    }

    fn complete(&mut self) -> Result<()> {
        self.flush()?;
        let disk = self.writer.get_ref().disk.as_ref();
        disk.map_or(Ok(()), File::sync_all).with_context(|| cannot_write(&self.path))?;
        if let Some(draft) = &self.draft {
            put_in_place(draft, &self.path).with_context(|| cannot_write(&self.path))?;
        }
        self.finished = true;
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.finished {
            return;
        }
        let path = if self.path == Path::new("-") { Path::new("standard output") } else { &self.path };
        let (path, file) = (path.display(), self.writer.get_ref());
        match &self.draft {
            Some(draft) if !self.worth_keeping && fs::remove_file(draft).is_ok() => {
                output::note(format_args!("{path} was not written"));
            }
            Some(draft) => output::note(format_args!(
                "{path} was not written; the incomplete output so far is in {}",
                draft.display()
            )),
            None if !file.begun && !self.worth_keeping => {
                // An empty file that stays does no harm.
                let _ = file.created.as_ref().map(fs::remove_file);
                output::note(format_args!("{path} was not written"));
            }
            None => output::note(format_args!("the output in {path} is incomplete")),
        }
    }
}

/// A new file beside the one that `path` leads to, or else among the temporary files.
fn create_draft(path: &Path, existing: Option<&Metadata>) -> io::Result<(PathBuf, File)> {
    let ending = format!("{}.partial", std::process::id());
    if let Some(draft) = destination(path).map(|path| path.with_added_extension(&ending))
        && let Ok(file) = File::create_new(&draft)
    {
        // Some file systems have no permissions to keep.
        let _ = existing.map(|metadata| file.set_permissions(metadata.permissions()));
        return Ok((draft, file));
    }
    let draft = std::env::temp_dir().join(format!("mlx-{:016x}.{ending}", fastrand::u64(..)));
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    Ok((draft, file))
}

/// Renames a whole draft. One that is elsewhere, or whose name cannot be replaced, as that of a file that is
/// mounted into a container, is copied.
fn put_in_place(draft: &Path, path: &Path) -> io::Result<()> {
    // Or a crash could leave the new name with none of the data.
    File::options().write(true).open(draft)?.sync_all()?;
    let beside = destination(path).filter(|place| place.file_name() == draft.with_extension("").file_stem());
    if let Some(place) = beside.filter(|place| fs::rename(draft, place).is_ok()) {
        // The new name outlasts a power cut only once its folder is synced, which not every file system can do.
        let _ = place.parent().map(|folder| File::open(folder).and_then(|folder| folder.sync_all()));
        return Ok(());
    }
    let mut file = File::create(path)?;
    io::copy(&mut File::open(draft)?, &mut file)?;
    file.sync_all()?;
    fs::remove_file(draft)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
