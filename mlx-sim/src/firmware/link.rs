//! How the two ends of a link agree on a speed and an FEC code, and why they may not.
//!
//! The registers are as Linux uses them. What the port can do, and the rules of agreement, are assumed.

use mlx_regs::physical::{PortDiagnosis, PortFec, Troubleshooting};
use mlx_regs::port::PortSpeed;

use super::port::first_port;
use super::{Outcome, ensure};
use crate::Profile;
use crate::model::Model;

/// PTYS's `proto_mask` for Ethernet.
const ETHERNET: u8 = 1 << 2;

/// The bits of PPLM's masks.
const NO_FEC: u8 = 1 << 0;
const FIRECODE: u8 = 1 << 1;
const REED_SOLOMON: u8 = 1 << 2;

/// The codes of PDDR for a link that is down.
const DISABLED: u32 = 1;
const NO_PARTNER: u32 = 2;
const NO_PARTNER_WHEN_FORCED: u32 = 36;
const FEC_MISMATCH: u32 = 38;
const NO_COMMON_SPEED: u32 = 39;

struct Speed {
    /// Its bit among the original link modes of PTYS, and among the extended ones.
    modes: [u32; 2],
    fec_codes: u8,
    usual_fec: u8,
}

const ALL_CODES: u8 = NO_FEC | FIRECODE | REED_SOLOMON;
/// 1G KX, 10G CR, 25G CR and 50G CR2.
const SPEEDS: [Speed; 4] = [
    Speed { modes: [1 << 1, 1 << 1], fec_codes: 0, usual_fec: NO_FEC },
    Speed { modes: [1 << 12, 1 << 4], fec_codes: NO_FEC | FIRECODE, usual_fec: NO_FEC },
    Speed { modes: [1 << 27, 1 << 6], fec_codes: ALL_CODES, usual_fec: REED_SOLOMON },
    Speed { modes: [1 << 30, 1 << 7], fec_codes: ALL_CODES, usual_fec: REED_SOLOMON },
];

/// The link modes of the speeds that `chosen` has a bit for.
fn link_modes(chosen: u8, extended: bool) -> u32 {
    let speeds = SPEEDS.iter().enumerate().filter(|(index, _)| chosen >> index & 1 != 0);
    speeds.map(|(_, speed)| speed.modes[usize::from(extended)]).sum()
}

fn speeds_of(modes: u32, extended: bool) -> u8 {
    (0..SPEEDS.len()).map(|index| 1 << index).filter(|&speed| link_modes(speed, extended) & modes != 0).sum()
}

/// What one end of a link is set to.
#[derive(Clone, Copy)]
pub struct Offer {
    /// A bit for each of [`SPEEDS`].
    speeds: u8,
    /// Whether they were set as extended link modes.
    extended: bool,
    forced: bool,
    /// The code for each of [`SPEEDS`], or 0 to leave it open.
    fec: [u8; SPEEDS.len()],
}

/// What a link that is up runs at.
#[derive(Clone, Copy)]
pub(super) struct Agreement {
    speed: usize,
    fec: u8,
}

impl Offer {
    pub(super) fn new(profile: Profile) -> Self {
        let speeds = speeds_of(profile.link_modes(), false);
        Self { speeds, extended: profile.has_extended_link_modes(), forced: false, fec: [0; _] }
    }

    fn meet(self, partner: Self) -> Result<Agreement, u32> {
        let failure = if self.forced { NO_PARTNER_WHEN_FORCED } else { NO_COMMON_SPEED };
        let speed = (self.speeds & partner.speeds).checked_ilog2().ok_or(failure)? as usize;
        match self.fec[speed] | partner.fec[speed] {
            0 => Ok(Agreement { speed, fec: SPEEDS[speed].usual_fec }),
            fec if fec.is_power_of_two() => Ok(Agreement { speed, fec }),
            _ => Err(FEC_MISMATCH),
        }
    }
}

impl Model {
    pub(super) fn is_flapping(&self) -> bool {
        self.now < self.faults.link_down_until
    }

    /// What the link runs at, or why it is down.
    pub(super) fn negotiate(&self) -> Result<Agreement, u32> {
        let agreement = self.agree()?;
        let is_trained = self.function.port.trained_at.is_some_and(|end| end <= self.now);
        if is_trained { Ok(agreement) } else { Err(NO_PARTNER) }
    }

    fn offer_changed(&mut self) {
        if self.options.ethernet.link_settings_at_once {
            let physical = &mut self.function.port.physical;
            physical.in_force = physical.offer;
            self.restart_link();
        }
    }

    /// What it would run at once it is trained. A wire that is no modelled card agrees to anything.
    pub(super) fn agree(&self) -> Result<Agreement, u32> {
        let port = &self.function.port;
        let own = port.physical.in_force;
        if !port.enabled || !port.uplink {
            return Err(DISABLED);
        }
        if self.is_flapping() {
            return Err(NO_PARTNER);
        }
        if port.loopback {
            return own.meet(own);
        }
        port.physical.cage.check()?;
        if !self.carrier || self.wire.is_none() {
            return Err(if own.forced { NO_PARTNER_WHEN_FORCED } else { NO_PARTNER });
        }
        own.meet(port.physical.partner.unwrap_or(own))
    }

    pub(super) fn port_speed(&mut self, register: &mut PortSpeed, write: bool) -> Outcome {
        const NEGOTIATED: u8 = 1;
        first_port(register.local_port())?;
        ensure(register.proto_mask() == ETHERNET, "the port speaks only Ethernet")?;
        let (supported, has_extended) =
            (Offer::new(self.profile).speeds, self.profile.has_extended_link_modes());
        if write {
            ensure(!self.is_virtual(), "a virtual function cannot set the speed")?;
            let (extended, wanted) = match (register.eth_proto_admin(), register.ext_eth_proto_admin()) {
                (original, 0) => (false, original),
                (original, extended) => {
                    ensure(has_extended, "the port has no extended link modes")?;
                    ensure(original == 0, "the two kinds of link mode exclude each other")?;
                    (true, extended)
                }
            };
            ensure(
                wanted != 0 && wanted & !link_modes(supported, extended) == 0,
                "the port does not have these speeds",
            )?;
            let (speeds, forced) = (speeds_of(wanted, extended), register.an_disable_admin());
            ensure(!forced || speeds.is_power_of_two(), "only one speed can be forced")?;
            let offer = &mut self.function.port.physical.offer;
            *offer = Offer { speeds, extended, forced, ..*offer };
            self.offer_changed();
        }

        let physical = &self.function.port.physical;
        let Offer { speeds, extended, forced, .. } = physical.offer;
        let in_use = self.negotiate().map_or(0, |agreement| 1 << agreement.speed);
        *register = PortSpeed::ZERO;
        register
            .set_local_port(1)
            .set_proto_mask(ETHERNET)
            .set_an_disable_cap(true)
            .set_an_disable_admin(forced);
        register.set_eth_proto_capability(link_modes(supported, false));
        if has_extended {
            register.set_ext_eth_proto_capability(link_modes(supported, true));
        }
        if extended {
            register
                .set_ext_eth_proto_admin(link_modes(speeds, true))
                .set_ext_eth_proto_oper(link_modes(in_use, true));
        } else {
            register
                .set_eth_proto_admin(link_modes(speeds, false))
                .set_eth_proto_oper(link_modes(in_use, false));
        }
        if let Some(partner) =
            physical.partner.filter(|partner| in_use != 0 && !partner.forced && !physical.in_force.forced)
        {
            register.set_an_status(NEGOTIATED).set_eth_proto_lp_advertise(link_modes(partner.speeds, false));
        }
        Ok(())
    }

    pub(super) fn port_fec(&mut self, register: &mut PortFec, write: bool) -> Outcome {
        first_port(register.local_port())?;
        let supported = Offer::new(self.profile).speeds;
        let codes: [u8; 4] = std::array::from_fn(|speed| SPEEDS[speed].fec_codes * (supported >> speed & 1));
        if write {
            let wanted = [
                0,
                register.fec_override_admin_10g_40g(),
                register.fec_override_admin_25g(),
                register.fec_override_admin_50g(),
            ];
            let possible = wanted
                .iter()
                .zip(codes)
                .all(|(wanted, codes)| wanted & !codes == 0 && wanted.count_ones() <= 1);
            let others = register.fec_override_admin_56g() | register.fec_override_admin_100g();
            ensure(possible && others == 0, "a speed takes at most one of the codes that it has")?;
            self.function.port.physical.offer.fec = wanted;
            self.offer_changed();
        }
        let [_, at_10g, at_25g, at_50g] = self.function.port.physical.offer.fec;
        *register = PortFec::ZERO;
        register
            .set_local_port(1)
            .set_fec_mode_active(self.negotiate().map_or(NO_FEC, |link| link.fec).into());
        register.set_fec_override_cap_10g_40g(codes[1]).set_fec_override_admin_10g_40g(at_10g);
        register.set_fec_override_cap_25g(codes[2]).set_fec_override_admin_25g(at_25g);
        register.set_fec_override_cap_50g(codes[3]).set_fec_override_admin_50g(at_50g);
        Ok(())
    }

    pub(super) fn port_diagnosis(&mut self, register: &mut PortDiagnosis, write: bool) -> Outcome {
        first_port(register.local_port())?;
        let mut page: Troubleshooting = zerocopy::transmute!(*register.page_data());
        let modelled = !write && register.page_select() == 1 && page.group_opcode() == 0;
        ensure(modelled, "only reading the troubleshooting page is modelled")?;
        page.set_status_opcode(self.negotiate().err().unwrap_or(0));
        *register.page_data_mut() = zerocopy::transmute!(page);
        Ok(())
    }
}
