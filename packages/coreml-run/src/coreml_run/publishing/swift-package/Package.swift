// swift-tools-version: 6.0

import PackageDescription

let package = Package(
    name: "Corefit",
    platforms: [.iOS(.v17), .macOS(.v14)],
    products: [.library(name: "Corefit", targets: ["Corefit"])],
    dependencies: [
        .package(url: "https://github.com/huggingface/swift-transformers", from: "1.3.3"),
        .package(url: "https://github.com/huggingface/swift-jinja.git", from: "2.4.2"),
    ],
    targets: [
        .target(
            name: "Corefit",
            dependencies: [
                .product(name: "Hub", package: "swift-transformers"),
                .product(name: "Tokenizers", package: "swift-transformers"),
                .product(name: "Jinja", package: "swift-jinja"),
            ]
        )
    ]
)
