fn main() -> std::process::ExitCode {
    portleak::cli::main()
}
