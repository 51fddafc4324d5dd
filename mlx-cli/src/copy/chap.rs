//! The file of `--chap`, whose keys are those of open-iscsi's `iscsid.conf`. No message quotes it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use mlx_protocols::iser::{Chap, Credentials};

const KEYS: [&str; 4] = ["username", "password", "username_in", "password_in"];
const MOST_BYTES: u64 = 1 << 20;

/// The values of [`KEYS`].
#[derive(Clone)]
pub(super) struct Secrets([Option<String>; 4]);

impl Secrets {
    pub(super) fn read(path: OsString) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "it has over 1 MiB");
        Self::parse(&bytes)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.context("it is not UTF-8; save it so")?.trim_start_matches('\u{feff}');
        let mut secrets = Self(Default::default());
        // A secret may have a "#" or an "=" in it.
        let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim_ascii);
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        {
            let (key, value) = line.split_once('=').unwrap_or_default();
            let key = key.trim_ascii().trim_start_matches("node.session.auth.");
            match KEYS.iter().position(|&known| known == key) {
                Some(index) => {
                    let earlier = secrets.0[index].replace(value.trim_ascii().into());
                    ensure!(earlier.is_none(), "line {number} sets {key} again");
                }
                // The other settings of iscsid.conf.
                None if key.contains('.') || matches!(key, "authmethod" | "chap_algs") => {}
                None => bail!("line {number} is not KEY = VALUE, with one of the keys {}", KEYS.join(", ")),
            }
        }
        secrets.chap()?;
        Ok(secrets)
    }

    pub(super) fn chap(&self) -> Result<Chap<'_>> {
        let [Some(name), Some(secret), target @ ..] = &self.0 else {
            bail!("it needs a username and a password")
        };
        let own = Credentials::new(name, secret.as_bytes())?;
        match target {
            [None, None] => Ok(Chap::one_way(own)),
            [Some(name), Some(secret)] => {
                let mut seed = [0; 16];
                File::open("/dev/urandom")
                    .and_then(|mut random| random.read_exact(&mut seed))
                    .context("cannot make a CHAP challenge")?;
                Ok(Chap::mutual(own, Credentials::new(name, secret.as_bytes())?, seed)?)
            }
            _ => bail!("mutual CHAP needs both username_in and password_in"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Secrets;

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        for text in [
            "username = me\npassword = a #b=c\n",
            "\u{feff}# mine\r\nusername=me\r\n\r\n\tpassword\t=\ta #b=c ",
            "node.startup = manual\nnode.session.auth.authmethod = CHAP\nnode.session.auth.username = me\n\
             node.session.auth.password = a #b=c\ndiscovery.sendtargets.auth.password = other\n",
        ] {
            let values = Secrets::parse(text.as_bytes()).unwrap().0;
            assert_eq!(values, [Some("me".into()), Some("a #b=c".into()), None, None], "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_but_not_quoted() {
        for (text, expected) in [
            (&b"hush"[..], "line 1 is not KEY = VALUE"),
            (b"username = me\nhush=hush", "line 2 is not KEY = VALUE"),
            (b"\xff\xfeu\0", "not UTF-8"),
            (b"password = hush", "needs a username"),
            (b"username = me\npassword =", "must not be empty"),
            (b"password = hush\npassword = hush", "line 2 sets password again"),
            (b"username = me\npassword = hush\npassword_in = hush2", "both username_in and password_in"),
            (
                b"username = me\npassword = hush\nusername_in = it\npassword_in = hush",
                "two different secrets",
            ),
        ] {
            let message = Secrets::parse(text).err().unwrap().to_string();
            assert!(message.contains(expected) && !message.contains("hush"), "{message}");
        }
    }
}
