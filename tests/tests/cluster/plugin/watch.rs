//! Runs `violations --watch` in the background of a test.

use std::{
    io::{BufRead, BufReader},
    sync::mpsc::{Receiver, channel},
    thread,
};

use anyhow::ensure;
use palisade_tests::{Background, Namespace, wait_until};

use super::kubectl_palisade;

pub struct Watch {
    _command: Background,
    lines: Receiver<String>,
}

impl Watch {
    pub fn start(ns: &Namespace) -> Self {
        let mut command = kubectl_palisade(ns, "violations --watch").start_piped();
        let (output, (sender, lines)) = (BufReader::new(command.stdout().unwrap()), channel());
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { _command: command, lines }
    }

    #[track_caller]
    pub fn wait_for_line(&self, text: &str) {
        wait_until(&format!("a line with {text}"), || {
            ensure!(
                self.lines.try_iter().any(|line| line.contains(text)),
                "no such line was printed"
            );
            Ok(())
        });
    }
}
