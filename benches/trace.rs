//! What a running `execfs trace` costs the processes that it does not follow.
//!
//! Any BPF program at the end of each system call has a cost, which differs much between processors.
//! So the yardstick is a program that returns at once. `cargo bench --bench trace`, as root, exits 1
//! if work takes over 1.5 times as long under a trace as under that program. Rounds of each take
//! turns, and the medians are compared.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::programs::RawTracePoint;

const ROUNDS: usize = 15;
const MAX_RATIO: f64 = 1.5;
/// The kernel frees programs and maps a little after they are detached.
const CLEAN_UP: Duration = Duration::from_millis(300);

const EMPTY_PROGRAM: &str = r#"
__attribute__((section("license"))) char licence[] = "Dual MIT/GPL";
__attribute__((section("raw_tp/sys_exit"))) int sys_exit(void *arguments) { return 0; }
"#;

/// A name, how often to do it in a round, and the work.
type Workload = (&'static str, u32, fn(&File));

const WORKLOADS: [Workload; 3] = [
    ("system call", 500_000, |_| _ = std::os::unix::process::parent_id()),
    ("write", 500_000, |mut null| null.write_all(b"x").unwrap()),
    ("fork, exec and exit", 200, |_| _ = Command::new("/bin/true").status().unwrap()),
];

fn nanoseconds(null: &File) -> [f64; 3] {
    WORKLOADS.map(|(_, count, work)| {
        let began = Instant::now();
        (0..count).for_each(|_| work(null));
        began.elapsed().as_nanos() as f64 / f64::from(count)
    })
}

fn compile_empty_program(directory: &Path) -> Vec<u8> {
    std::fs::write(directory.join("empty.c"), EMPTY_PROGRAM).unwrap();
    let mut clang = Command::new("clang-14");
    clang.args(["-target", "bpfel", "-O2", "-c", "empty.c"]).current_dir(directory);
    assert!(clang.status().expect("this benchmark needs clang-14").success());
    std::fs::read(directory.join("empty.o")).unwrap()
}

fn under_empty_program(object: &[u8], null: &File) -> [f64; 3] {
    let mut object = Ebpf::load(object).unwrap();
    let program: &mut RawTracePoint = object.program_mut("sys_exit").unwrap().try_into().unwrap();
    program.load().unwrap();
    program.attach("sys_exit").unwrap();
    nanoseconds(null)
}

fn under_trace(directory: &Path, null: &File) -> [f64; 3] {
    let mut trace = Command::new(env!("CARGO_BIN_EXE_execfs"));
    let mut trace = trace.arg("trace").arg(directory).stderr(Stdio::piped()).spawn().unwrap();
    let note = BufReader::new(trace.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(note.contains("ready"), "{note}");
    let times = nanoseconds(null);
    trace.kill().unwrap();
    trace.wait().unwrap();
    times
}

fn main() -> ExitCode {
    if !rustix::process::geteuid().is_root() {
        eprintln!("skipped: this benchmark needs root");
        return ExitCode::SUCCESS;
    }
    let directory = tempfile::tempdir().unwrap();
    let object = compile_empty_program(directory.path());
    let null = File::create("/dev/null").unwrap();
    let (mut bare, mut empty, mut traced) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        bare.push(nanoseconds(&null));
        empty.push(under_empty_program(&object, &null));
        std::thread::sleep(CLEAN_UP);
        traced.push(under_trace(directory.path(), &null));
        std::thread::sleep(CLEAN_UP);
    }
    let mut is_within = true;
    println!("{:20} {:>10} {:>10} {:>10} {:>6}", "ns", "no BPF", "empty BPF", "traced", "ratio");
    for (index, (name, ..)) in WORKLOADS.into_iter().enumerate() {
        let [bare, empty, traced] = [&bare, &empty, &traced].map(|rounds| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[index]).collect();
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!("{name:20} {bare:10.0} {empty:10.0} {traced:10.0} {:6.2}", traced / empty);
        is_within &= traced / empty <= MAX_RATIO;
    }
    if is_within { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
