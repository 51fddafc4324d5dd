//! `SCHEME://IP[:PORT]/PATH`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};

pub(super) struct Url {
    pub(super) host: IpAddr,
    pub(super) port: Option<u16>,
    /// Percent-decoded, and without the first slash.
    pub(super) path: String,
}

impl Url {
    /// `text` is what follows the scheme.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (authority, path) = text.split_once('/').unwrap_or((text, ""));
        let bare = authority.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(authority);
        let (host, port) = match authority.parse::<SocketAddr>() {
            Ok(address) => (address.ip(), Some(address.port())),
            Err(_) => {
                let expected =
                    || format!("'{authority}' is no IP address, as 192.0.2.1 and [2001:db8::1]:4420 are");
                (bare.parse().ok().with_context(expected)?, None)
            }
        };
        let path =
            percent_encoding::percent_decode_str(path).decode_utf8().context("the path is not UTF-8")?;
        Ok(Self { host, port, path: path.into_owned() })
    }

    /// The path's two parts, if it is a name, a slash and a number.
    pub(super) fn name_and_number(&self) -> Option<(&str, u64)> {
        let (name, number) = self.path.rsplit_once('/').filter(|(name, _)| !name.is_empty())?;
        Some((name, number.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_ports_and_escapes_are_read() {
        let url = Url::parse("[2001:db8::1]:7/a%20b/c/3").unwrap();
        assert_eq!((url.host, url.port), ("2001:db8::1".parse().unwrap(), Some(7)));
        assert_eq!(url.name_and_number(), Some(("a b/c", 3)));
        assert_eq!(Url::parse("[::1]/a/1").unwrap().port, None);
        for unnumbered in ["192.0.2.1", "192.0.2.1/a", "192.0.2.1//1", "192.0.2.1/a/b"] {
            assert_eq!(Url::parse(unnumbered).unwrap().name_and_number(), None);
        }
        for bad in ["", "server/a/1", "192.0.2.1:70000/a/1", "192.0.2.1/%ff/1"] {
            assert!(Url::parse(bad).is_err(), "{bad}");
        }
    }
}
