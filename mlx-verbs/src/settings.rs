//! What the environment asks for.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use mlx_hal_linux::PciAddress;
use mlx_sim::{Profile, UnknownProfile};

use crate::boundary::{Errno, LACKING, ensure};

/// The launcher sets this to the default address that it has kept for the program.
pub(crate) const RESERVED: &str = "MLX_RESERVED_IP";

#[derive(Debug, PartialEq)]
pub(crate) struct Settings {
    pub(crate) device: DeviceName,
    /// With the length of its prefix.
    pub(crate) address: Option<(IpAddr, u8)>,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) mtu: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) enum DeviceName {
    Pci(PciAddress),
    Model(ModelSettings),
}

#[derive(Debug, PartialEq)]
pub(crate) struct ModelSettings {
    pub(crate) profile: Profile,
    pub(crate) seed: Option<u64>,
    pub(crate) fabric: Option<PathBuf>,
    pub(crate) reserved: Option<IpAddr>,
    pub(crate) loss: f64,
    pub(crate) delay: Duration,
    pub(crate) capture: Option<PathBuf>,
}

pub(crate) fn is_on(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Fails if libmlx5's variable for a kind of queue insists on huge pages, which we cannot promise.
pub(crate) fn allow_ordinary_pages(variable: &str) -> Result<(), Errno> {
    ensure(std::env::var_os(variable).is_none_or(|value| !value.eq_ignore_ascii_case("HUGE")), LACKING)
}

/// The variables, of which an empty one counts as unset.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn parse<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
        let read = |value: OsString| {
            parse(value.to_string_lossy().trim()).map_err(|problem| format!("{name}={value:?}: {problem}"))
        };
        self.get(name).map(read).transpose()
    }
}

fn number<T: FromStr>(text: &str, is_valid: impl Fn(&T) -> bool, expected: &str) -> Result<T, String> {
    text.parse().ok().filter(is_valid).ok_or_else(|| format!("expected {expected}"))
}

fn network(text: &str) -> Result<(IpAddr, u8), String> {
    const EXPECTED: &str = "one host's address and its prefix, such as 192.0.2.1/24";
    let (ip, prefix) = text.split_once('/').map_or((text, None), |(ip, prefix)| (ip, Some(prefix)));
    let ip = number(ip, |ip: &IpAddr| !ip.is_multicast() && !ip.is_unspecified(), EXPECTED)?.to_canonical();
    let bits = if ip.is_ipv4() { 32 } else { 128 };
    Ok((ip, prefix.map_or(Ok(bits), |prefix| number(prefix, |&prefix| prefix <= bits, EXPECTED))?))
}

fn loss(text: &str) -> Result<f64, String> {
    let (text, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    Ok(number::<f64>(
        text,
        |share| (0.0..=whole).contains(share),
        "a share of the frames, such as 0.01 or 1%",
    )? / whole)
}

fn delay(text: &str) -> Result<Duration, String> {
    const EXPECTED: &str = "a time of up to a minute, such as 200us, 5ms or 1s";
    let units = [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("0", 0.0)];
    let split = |(unit, seconds): (&str, f64)| match seconds == 0.0 {
        true => (text == unit).then_some((text, seconds)),
        false => Some((text.strip_suffix(unit)?.trim_end(), seconds)),
    };
    let (count, unit) = units.into_iter().find_map(split).ok_or(format!("expected {EXPECTED}"))?;
    Ok(Duration::from_secs_f64(
        number(count, |count: &f64| (0.0..=60.0).contains(&(count * unit)), EXPECTED)? * unit,
    ))
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self, String> {
        Self::read(&Variables(&|name| std::env::var_os(name)))
    }

    fn read(variables: &Variables<'_>) -> Result<Self, String> {
        let (loss, delay) = (variables.parse("MLX_LOSS", loss)?, variables.parse("MLX_DELAY", delay)?);
        let reserved = variables.parse(RESERVED, |text| number(text, |_| true, "an IP address"))?;
        let model = |profile, seed| {
            DeviceName::Model(ModelSettings {
                profile,
                seed,
                fabric: variables.get("MLX_FABRIC").map(PathBuf::from),
                reserved,
                loss: loss.unwrap_or(0.0),
                delay: delay.unwrap_or_default(),
                capture: variables.get("MLX_CAPTURE").map(PathBuf::from),
            })
        };
        let device = variables.parse("MLX_DEVICE", |text| {
            let Some(name) = text.strip_prefix("sim:") else {
                let expected = "a PCI address such as 0000:03:00.0 or 03:00.0, or sim:PROFILE[@SEED]";
                return number(text, |_| true, expected).map(DeviceName::Pci);
            };
            let (profile, seed) =
                name.split_once('@').map_or((name, None), |(profile, seed)| (profile, Some(seed)));
            let seed = seed.map(|seed| number(seed, |_| true, "a decimal seed after @")).transpose()?;
            Ok(model(profile.parse().map_err(|error: UnknownProfile| error.to_string())?, seed))
        })?;
        let device = device.unwrap_or_else(|| model(Profile::Cx4Lx, None));
        let is_model = matches!(device, DeviceName::Model(_));
        let misplaced = |name: &&str| !is_model && variables.get(name).is_some();
        if let Some(name) = ["MLX_LOSS", "MLX_DELAY", "MLX_CAPTURE"].into_iter().find(misplaced) {
            return Err(format!("{name} works only on a model, and MLX_DEVICE names a card"));
        }
        let mtu =
            |text: &str| number(text, |mtu| (352..=65_535).contains(mtu), "an IP MTU from 352, such as 9000");
        Ok(Self {
            device,
            address: variables.parse("MLX_IP", network)?,
            gateway: variables.parse("MLX_GATEWAY", |text| number(text, |_| true, "an IP address"))?,
            mtu: variables.parse("MLX_MTU", mtu)?.unwrap_or(if is_model { 9000 } else { 1500 }),
        })
    }
}

#[test]
fn values_are_read_or_refused_by_name() {
    let read = |pairs: &[(&str, &str)]| {
        Settings::read(&Variables(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())))
    };
    let pairs = [
        ("MLX_DEVICE", "sim:cx5@7"),
        ("MLX_IP", "192.0.2.1/24\r"),
        ("MLX_LOSS", "50%"),
        ("MLX_DELAY", "2 ms"),
    ];
    let Settings { device: DeviceName::Model(model), address, .. } = read(&pairs).unwrap() else { panic!() };
    assert_eq!((model.profile, model.seed, model.loss), (Profile::Cx5, Some(7), 0.5));
    assert_eq!((model.delay.as_micros(), address), (2000, Some(([192, 0, 2, 1].into(), 24))));
    let wrong = [
        ("MLX_DEVICE", "sim:cx3"),
        ("MLX_DEVICE", "eth0"),
        ("MLX_IP", "192.0.2.1/33"),
        ("MLX_IP", "0.0.0.0"),
        ("MLX_LOSS", "2"),
        ("MLX_LOSS", "NaN"),
        ("MLX_DELAY", "10"),
        ("MLX_DELAY", "-1ms"),
        ("MLX_MTU", "68"),
    ];
    for pair in wrong {
        assert!(read(&[pair]).unwrap_err().starts_with(pair.0), "{pair:?}");
    }
    assert!(read(&[("MLX_DEVICE", "03:00.0"), ("MLX_LOSS", "1%")]).unwrap_err().contains("only on a model"));
}
