//! RDMA, on a card whose completions or whose answers about itself are hostile.

#![no_main]

mod answers;
mod completions;
mod transport;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;

#[derive(Arbitrary, Debug)]
enum Input {
    Completions(completions::Input),
    Answers(answers::Input),
    Transport(transport::Input),
}

fuzz_target!(|input: Input| match input {
    Input::Completions(input) => completions::run(&input),
    Input::Answers(input) => answers::run(input),
    Input::Transport(input) => transport::run(&input),
});
