// swift-tools-version: 6.0
// Tests the package that bundles carry. `tools/nox -s swift` runs this.

import PackageDescription

#if os(macOS)
    let dependencies: [Package.Dependency] = [
        .package(path: "../packages/coreml-run/src/coreml_run/publishing/swift-package")
    ]
    let corefit = Target.Dependency.product(name: "Corefit", package: "swift-package")
    let standIns: [Target] = []
#else
    // The same sources, over modules with the libraries' signatures that pass each call to Python.
    let dependencies: [Package.Dependency] = []
    let corefit = Target.Dependency.target(name: "Corefit")
    let standIns: [Target] = [
        .target(
            name: "Corefit", dependencies: ["CoreML", "Hub", "Jinja", "Tokenizers"],
            path: "StandIns/Corefit", swiftSettings: [.unsafeFlags(["-warnings-as-errors"])]),
        .target(name: "CoreML", dependencies: ["Python"], path: "StandIns/CoreML"),
        .target(name: "Hub", path: "StandIns/Hub"),
        .target(name: "Jinja", dependencies: ["Python"], path: "StandIns/Jinja"),
        .target(name: "Tokenizers", dependencies: ["Hub", "Python"], path: "StandIns/Tokenizers"),
        .target(name: "Python", path: "StandIns/Python"),
    ]
#endif

let package = Package(
    name: "CorefitTests",
    platforms: [.macOS(.v15)],
    dependencies: dependencies,
    targets: standIns + [
        .executableTarget(name: "drive", dependencies: [corefit]),
        .testTarget(name: "CorefitTests", dependencies: [corefit], path: "Tests"),
    ]
)
