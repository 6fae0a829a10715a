//! Fuzz targets: no input may panic any of them.

mod names;
mod text;
mod tunnel;
mod wire;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 4] = [
    Target { name: "names", run: names::run, seeds: names::seeds },
    Target { name: "text", run: text::run, seeds: text::seeds },
    Target { name: "wire", run: wire::run, seeds: wire::seeds },
    Target { name: "tunnel", run: tunnel::run, seeds: tunnel::seeds },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_takes_its_seeds_and_blind_mutations_of_them() {
        let mut rng = fastrand::Rng::with_seed(1);
        for target in &TARGETS {
            let seeds = (target.seeds)();
            assert!(!seeds.is_empty());
            for round in 0..3000 {
                let mut input = seeds[round % seeds.len()].clone();
                for _ in 0..round / seeds.len() % 5 {
                    let at = rng.usize(..input.len());
                    input[at] = rng.u8(..);
                }
                let survived = std::panic::catch_unwind(|| (target.run)(&input)).is_ok();
                assert!(survived, "{} panics on {input:02x?}", target.name);
            }
        }
    }
}
