use std::fmt;

/// Something that `check` has found.
pub struct Finding {
    pub is_obstacle: bool,
    problem: String,
    fix: String,
}

impl Finding {
    pub fn obstacle(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_obstacle: true, problem: problem.into(), fix: fix.into() }
    }

    pub fn warning(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_obstacle: false, ..Self::obstacle(problem, fix) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = if self.is_obstacle { "problem" } else { "warning" };
        write!(f, "{level}: {}\n  fix: {}", self.problem, self.fix)
    }
}
