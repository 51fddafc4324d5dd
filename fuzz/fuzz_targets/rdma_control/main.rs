//! RDMA, on a card that is started for each input: with hostile answers about itself, or with its rarer features in any order.

#![no_main]

mod answers;
mod transport;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;

#[derive(Arbitrary, Debug)]
enum Input {
    Answers(answers::Input),
    Transport(transport::Input),
}

fuzz_target!(|input: Input| match input {
    Input::Answers(input) => answers::run(input),
    Input::Transport(input) => transport::run(&input),
});
