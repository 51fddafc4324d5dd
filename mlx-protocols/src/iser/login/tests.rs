//! Logins with a scripted target. The hashes are from Python's `hashlib`.

#![expect(clippy::unwrap_used, reason = "a test may panic")]

extern crate std;

use std::string::String;
use std::vec::Vec;

use super::super::chap::{Credentials, UNPROVEN};
use super::*;
use crate::scsi::Lun;

const ID: [u8; 6] = [0x80, 1, 2, 3, 4, 5];

/// A response's flags, and its text with spaces for zeros.
type Response<'a> = (u8, &'a str);

const NO_PROOF: Response = (0x81, "AuthMethod=None");
const USE_CHAP: Response = (0, "AuthMethod=CHAP TargetPortalGroupTag=1");
const CHALLENGE: Response = (0, "CHAP_A=5 CHAP_I=7 CHAP_C=0x0102ff");
const PROOF: Response = (0x81, "CHAP_N=it CHAP_R=0x35dac17841cb174be53c894ca2457c2c");
const AGREEMENT: Response = (0x87, "RDMAExtensions=Yes ImmediateData=No FirstBurstLength=Irrelevant");

fn own() -> Credentials<'static> {
    Credentials::new("us", b"our secret").unwrap()
}

fn mutual() -> Chap<'static> {
    Chap::mutual(own(), Credentials::new("it", b"its secret").unwrap(), [9; 16]).unwrap()
}

/// The text of each request, if the last response completes the login.
fn log_in(chap: Option<&mut Chap<'_>>, responses: &[Response]) -> Result<Vec<String>, Error> {
    let mut session = Session::new(Lun(0));
    let mut login = Login::new(&mut session, ("iqn.a", "iqn.b"), ID, chap)?;
    let mut requests = Vec::new();
    for (left, &(flags, text)) in (0..responses.len()).rev().zip(responses) {
        let request = login.request();
        requests.push(String::from_utf8_lossy(Header::parse(&request)?.1).replace('\0', " "));
        let (opcode, lengths, lun) =
            (wire::LOGIN_RESPONSE, (text.len() as u32).into(), [0x80, 1, 2, 3, 4, 5, 0, 1]);
        let header = Header { kind: Header::CONTROL, opcode, flags, lengths, lun, ..Header::default() };
        assert_eq!(login.hear(&[header.as_bytes(), text.replace(' ', "\0").as_bytes()].concat())?, left == 0);
    }
    Ok(requests)
}

#[test]
fn mutual_chap_proves_both_sides_with_a_new_challenge_each_time() {
    let (mut chap, script) = (mutual(), [USE_CHAP, CHALLENGE, PROOF, AGREEMENT]);
    let requests = log_in(Some(&mut chap), &script).unwrap();
    assert_eq!(
        requests.first_chunk().unwrap(),
        &[
            "InitiatorName=iqn.a TargetName=iqn.b SessionType=Normal AuthMethod=CHAP,None ",
            "CHAP_A=5 ",
            "CHAP_N=us CHAP_R=0x80d5a3e4733513abf59c10852d8b42af CHAP_I=1 CHAP_C=0x448ddcc1ca8a5d3cc39df0f32fa5f302 ",
        ]
    );
    assert_eq!(log_in(Some(&mut chap), &script), Err(UNPROVEN));
    assert!(!std::format!("{chap:?}").contains(['[', '9']), "it shows a secret or the seed");
}

#[test]
fn a_target_cannot_slip_past_mutual_chap() {
    for script in [
        &[(0, "AuthMethod=None")][..],
        &[(0, "")],
        &[USE_CHAP, CHALLENGE, (0x81, "")],
        &[USE_CHAP, CHALLENGE, (0, "")],
        &[USE_CHAP, CHALLENGE, (0x81, "CHAP_N=other CHAP_R=0x35dac17841cb174be53c894ca2457c2c")],
        &[USE_CHAP, CHALLENGE, (0x81, "CHAP_N=it CHAP_R=0x35dac17841cb174be53c894ca2457c2d")],
        &[USE_CHAP, CHALLENGE, (0x81, "CHAP_N=it CHAP_R=0x0035dac17841cb174be53c894ca2457c2c")],
    ] {
        assert_eq!(log_in(Some(&mut mutual()), script), Err(UNPROVEN), "{script:?}");
    }
    for script in [
        &[AGREEMENT][..],
        &[NO_PROOF],
        &[(0x81, "")],
        &[(0x81, "AuthMethod=CHAP")],
        &[(0x83, "")],
        &[USE_CHAP, (0x81, CHALLENGE.1)],
    ] {
        assert!(matches!(log_in(Some(&mut mutual()), script), Err(Error::Protocol(_))), "{script:?}");
    }
}

#[test]
fn one_way_chap_is_for_the_target_to_ask_for() {
    for security in
        [&[NO_PROOF][..], &[(0x81, "AuthMethod=CHAP")], &[USE_CHAP, CHALLENGE, (0, ""), (0x81, "")]]
    {
        log_in(Some(&mut Chap::one_way(own())), &[security, &[AGREEMENT]].concat()).unwrap();
    }
    assert_eq!(log_in(None, &[USE_CHAP]), Err(refusal(AUTHENTICATION_FAILED)));
    for challenge in
        ["CHAP_A=7 CHAP_I=7 CHAP_C=0x01", "CHAP_A=5 CHAP_I=256 CHAP_C=0x01", "CHAP_A=5 CHAP_I=7 CHAP_C=0x"]
    {
        let outcome = log_in(Some(&mut Chap::one_way(own())), &[USE_CHAP, (0, challenge)]);
        assert!(matches!(outcome, Err(Error::Protocol(_))), "{challenge}");
    }
}

#[test]
fn the_targets_own_offers_are_answered() {
    let offers = (0x04, "RDMAExtensions=Yes TargetAlias=a IFMarker=Yes X-vendor=1");
    let requests = log_in(None, &[NO_PROOF, offers, (0x87, "")]).unwrap();
    assert_eq!(requests.last().unwrap(), "IFMarker=No X-vendor=NotUnderstood ");
}

#[test]
fn what_cannot_work_ends_the_login() {
    let many = "X-key=1 ".repeat(60);
    for rest in [
        &[(0x87, "")][..],
        &[(0x87, "RDMAExtensions=No")],
        &[(0x87, "RDMAExtensions=Yes HeaderDigest=CRC32C")],
        &[(0x87, "RDMAExtensions=Yes InitialR2T=No")],
        &[(0x87, "RDMAExtensions")],
        &[(0x44, "RDMAExt")],
        &[(0x04, many.as_str())],
        &[(0x04, ""); 17],
    ] {
        assert!(matches!(log_in(None, &[&[NO_PROOF], rest].concat()), Err(Error::Protocol(_))), "{rest:?}");
    }
}
