//! Compares what this driver asks of the card with what Linux's driver does, field by field and in order.
//!
//! This is what catches a model that is too lenient. `cargo xtask ci linux` leaves the model's log of Linux
//! in `target/linux-logs/PROFILE.jsonl` and then runs this test, which can be run again alone:
//! `cargo test -p mlx-core --test like_linux -- --ignored every_difference`.
//!
//! To cover a new feature, have Linux use it in a guest script and this driver in `tour.rs`. `kinds.rs` says
//! how its messages are read, and `differences.txt` holds the differences that are meant. `order.rs` has the rules
//! of order.
//!
//! Queue pairs and regions are compared apart, by `verbs.rs` and `verbs-differences.txt`, and so is the e-switch, by
//! `eswitch.rs` and `eswitch-differences.txt`.

mod eswitch;
mod habits;
mod kinds;
mod list;
mod order;
mod rules;
mod tour;
mod verbs;
mod verbs_order;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use mlx_regs::Opcode;
use mlx_sim::{Card, Options, Profile};

use self::habits::Habits;
use self::list::List;
use self::order::Driver;

const LIST: &str = include_str!("differences.txt");
const SWITCH_LIST: &str = include_str!("eswitch-differences.txt");
const RULES_LIST: &str = include_str!("rules-differences.txt");
const VERBS_LIST: &str = include_str!("verbs-differences.txt");

/// The model's log of this driver.
fn our_log(profile: Profile) -> String {
    // The guest's card has no RoCE either.
    let card = Card::with_options(profile, Options::new().roce(false).log_sends(true));
    tour::run(&card).unwrap_or_else(|error| panic!("the tour of {profile}: {error}"));
    assert_eq!(card.violations(), []);
    let mut log = Vec::new();
    card.write_log(&mut log).unwrap();
    String::from_utf8(log).unwrap()
}

/// What a guest left in the folder that `variable` names, or else in `target/usual`. Each is named for its profile.
fn logs(variable: &str, usual: &str) -> Vec<(&'static str, PathBuf)> {
    let usual = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target").join(usual);
    let folder = env::var_os(variable).map_or_else(usual, PathBuf::from);
    let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let named = |path: PathBuf| {
        let name = path.file_name().unwrap().to_str().unwrap().trim_end_matches(".jsonl");
        (name.split('+').next().unwrap().parse::<Profile>().unwrap().name(), path)
    };
    let logs: Vec<_> = entries.map(|entry| named(entry.unwrap().path())).collect();
    assert!(!logs.is_empty(), "{} holds no log", folder.display());
    logs
}

fn compare(profile: &str, ours: &Habits, linux: &Habits) -> BTreeSet<String> {
    let (differences, (kinds, fields)) = (ours.differences_from(linux), ours.shared_with(linux));
    println!("{profile}: {kinds} kinds of message, {fields} fields, {} differences", differences.len());
    differences
}

fn judge(list: &str, found: &BTreeMap<&str, BTreeSet<String>>) {
    let complaints = List::parse(list).judge(found);
    assert!(complaints.is_empty(), "mend the driver, or the list:\n{}\n", complaints.join("\n"));
}

#[test]
#[ignore = "it needs the logs that `cargo xtask ci linux` makes"]
fn every_difference_from_linux_has_its_reason() {
    // A profile's logs are `PROFILE.jsonl`, and any `PROFILE+MORE.jsonl`.
    let mut habits = BTreeMap::<_, Habits>::new();
    for (profile, path) in logs("MLX_LINUX_LOGS", "linux-logs") {
        habits.entry(profile).or_default().learn(&fs::read_to_string(path).unwrap());
    }
    let ours = |profile: &str| Habits::of(&our_log(profile.parse().unwrap()));
    let found = habits.iter().map(|(&profile, linux)| (profile, compare(profile, &ours(profile), linux)));
    judge(LIST, &found.collect());
}

#[test]
#[ignore = "it needs the logs that `cargo xtask ci linux` makes"]
fn every_difference_in_order_would_show_since_linux_keeps_the_rules() {
    let mut steps = BTreeMap::<_, Vec<_>>::new();
    for (profile, path) in logs("MLX_LINUX_LOGS", "linux-logs") {
        steps.entry(profile).or_default().extend(order::steps(&fs::read_to_string(path).unwrap()));
    }
    let complaints: Vec<_> = steps
        .iter()
        .flat_map(|(profile, steps)| order::complaints(Driver::Linux, profile.parse().unwrap(), steps))
        .collect();
    assert_eq!(complaints, [""; 0]);
}

#[test]
#[ignore = "it needs the logs that `cargo xtask ci --full rules` makes"]
fn rules_differ_from_linux_only_as_listed() {
    let found = logs("MLX_RULES_LOGS", "rules-logs").into_iter().map(|(profile, path)| {
        let logs = [rules::our_log(profile.parse().unwrap()), fs::read_to_string(path).unwrap()];
        let [ours, linux] = logs.map(|log| Habits::of(&rules::of_rules(&log)));
        (profile, compare(profile, &ours, &linux))
    });
    judge(RULES_LIST, &found.collect());
}

/// Both drivers played the same examples in both roles, so each is its own tour.
#[test]
#[ignore = "it needs the logs that `cargo xtask ci --full rdma-peers` makes"]
fn queue_pairs_and_regions_differ_from_linux_only_as_listed() {
    let mut found = BTreeMap::new();
    for (profile, folder) in logs("MLX_VERBS_LOGS", "verbs-logs") {
        let [linux, ours] = ["card0.jsonl", "card1.jsonl"].map(|card| {
            let log = fs::read_to_string(folder.join(card)).unwrap();
            let complaints = verbs_order::complaints(&verbs_order::commands(&log), verbs_order::OF_EXAMPLES);
            assert_eq!(complaints, BTreeSet::new(), "{card} of {profile}");
            Habits::of(&log).of_verbs()
        });
        found.insert(profile, compare(profile, &ours, &linux));
    }
    judge(VERBS_LIST, &found);
}

fn our_switch_log() -> String {
    let (card, mut log) =
        (Card::with_options(Profile::BlueFieldDpu, Options::new().init_pages(40)), Vec::new());
    mlx_core::Operation::wait(eswitch::tour(&card), &mut card.delay()).unwrap();
    card.write_log(&mut log).unwrap();
    String::from_utf8(log).unwrap()
}

#[test]
#[ignore = "it needs the logs that `cargo xtask ci --full eswitch` makes"]
fn the_eswitch_differs_from_linux_only_as_listed() {
    let mut found = BTreeMap::new();
    for (profile, folder) in logs("MLX_SWITCH_LOGS", "switch-logs") {
        let [linux, ours] =
            [fs::read_to_string(folder.join("card0.jsonl")).unwrap(), our_switch_log()].map(|log| {
                eswitch::check_order(&log);
                Habits::of(&eswitch::part_of(&log))
            });
        found.insert(profile, compare(profile, &ours, &linux));
    }
    judge(SWITCH_LIST, &found);
}

#[test]
fn the_host_is_enabled_only_while_the_switch_is_ready_and_that_list_is_sound() {
    eswitch::check_order(&our_switch_log());
    List::parse(SWITCH_LIST);
    assert_eq!(list::without_source(SWITCH_LIST), [""; 0]);
}

#[test]
fn the_tour_keeps_the_rules_of_order_on_every_profile_and_the_list_is_sound() {
    List::parse(LIST);
    assert_eq!(list::without_source(LIST), [""; 0]);
    List::parse(VERBS_LIST);
    List::parse(RULES_LIST);
    assert_eq!(list::without_source(RULES_LIST), [""; 0]);
    for &profile in Profile::ETHERNET {
        assert_eq!(order::complaints(Driver::Ours, profile, &order::steps(&our_log(profile))), [""; 0]);
    }
}

/// The differences that show after `change` has been made to the first command with that opcode.
fn after_changing(opcode: Opcode, change: impl FnOnce(&mut [u8])) -> BTreeSet<String> {
    let log = our_log(Profile::Cx4Lx);
    let line = log.lines().find(|line| line.contains(&format!("\"{opcode}\""))).unwrap();
    let original =
        serde_json::from_str::<serde_json::Value>(line).unwrap()["in"].as_str().unwrap().to_owned();
    let mut input = hex::decode(&original).unwrap();
    change(&mut input);
    let changed = log.replace(line, &line.replacen(&original, &hex::encode(input), 1));
    Habits::of(&changed).differences_from(&Habits::of(&log))
}

#[test]
fn one_changed_bit_shows_even_where_no_field_is_declared() {
    let only = |difference: &str| BTreeSet::from([difference.to_owned()]);
    assert_eq!(after_changing(Opcode::CREATE_MKEY, |_| ()), BTreeSet::new());
    assert_eq!(
        after_changing(Opcode::CREATE_MKEY, |input| input[0x12] ^= 1 << 5),
        only("CREATE_MKEY: rw: Linux 0, ours 1")
    );
    assert_eq!(
        after_changing(Opcode::CREATE_MKEY, |input| input[0x1d..0x20].fill(0)),
        only("CREATE_MKEY: pd: Linux set, ours 0")
    );
    assert_eq!(
        after_changing(Opcode::ALLOC_PD, |input| input[0xf] = 4),
        only("ALLOC_PD: undeclared bits of byte 0xf: Linux 0, ours 4")
    );
}
