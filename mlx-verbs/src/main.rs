//! `mlx-verbs PROGRAM [ARGUMENT...]`: runs a program with the library preloaded.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const LIBRARY: &str = "libmlx_verbs.so";
const USAGE: &str = "usage: mlx-verbs PROGRAM [ARGUMENT...]
Runs a libibverbs or librdmacm program on the mlx driver.
  MLX_DEVICE   a card's PCI address, or sim:PROFILE[@SEED] (default: sim:cx4lx)
  MLX_IP       the RoCE address, such as 192.0.2.1/24 (on a model: the first free one from 127.0.0.2)
  MLX_FABRIC   the folder in which models meet
docs/verbs.md has the other settings.";

fn preloaded() -> Result<OsString, String> {
    let own = env::current_exe().map_err(|error| format!("cannot find my own file: {error}"))?;
    // `cargo run` refreshes only the one in `deps`.
    let places = [own.with_file_name("deps").join(LIBRARY), own.with_file_name(LIBRARY)];
    let library = places.into_iter().find(|path| path.is_file());
    let mut list = library.ok_or(format!("there is no {LIBRARY} beside {own:?}"))?.into_os_string();
    // The loader would split it, warn, and run the program on the stock libraries.
    if list.as_encoded_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!("{list:?} cannot be preloaded, since its path has a space or a colon"));
    }
    env::var_os("LD_PRELOAD").iter().for_each(|others| list.extend([OsStr::new(" "), others]));
    Ok(list)
}

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let (failure, status) = match (arguments.next(), preloaded()) {
        (Some(option), _) if option == "-h" || option == "--help" => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        (None, _) => (USAGE.into(), 2),
        (_, Err(failure)) => (format!("mlx-verbs: {failure}"), 1),
        (Some(program), Ok(list)) => {
            let reserved = mlx_verbs::reserve_address();
            let variable = reserved.iter().map(|(name, ip, _file)| (name, ip.to_string()));
            let error = Command::new(&program).args(arguments).env("LD_PRELOAD", list).envs(variable).exec();
            (format!("mlx-verbs: cannot run {program:?}: {error}"), 127)
        }
    };
    eprintln!("{failure}");
    ExitCode::from(status)
}
